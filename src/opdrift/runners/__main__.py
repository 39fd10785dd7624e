"""Makes one run: python -m opdrift.runners PTE INPUTS OUTPUT_DIR NAME [ARGUMENTS]"""

import sys
from pathlib import Path

from opdrift.core.errors import BadInput
from opdrift.core.runner import built_in

pte, inputs, outputs, *words = sys.argv[1:]
try:
    sys.exit(built_in(words).run(Path(pte), Path(inputs), Path(outputs)))
except BadInput as error:
    sys.exit(str(error))

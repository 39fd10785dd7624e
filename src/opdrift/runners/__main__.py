"""Makes one run: python -m opdrift.runners PTE INPUTS OUTPUT_DIR OPTIONS NAME [ARGUMENTS]"""

import json
import sys
from pathlib import Path

from opdrift.core.errors import BadInput
from opdrift.core.runner import built_in

pte, inputs, outputs, options, *words = sys.argv[1:]
try:
    sys.exit(built_in(words).run(Path(pte), Path(inputs), Path(outputs), json.loads(options)))
except BadInput as error:
    sys.exit(str(error))

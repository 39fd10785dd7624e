import sys

from opdrift.commands import main

sys.exit(main())

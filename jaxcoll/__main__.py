import sys

from jaxcoll._cli import main

sys.exit(main())

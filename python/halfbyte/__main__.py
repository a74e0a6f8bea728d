import sys

from _halfbyte_command import main

sys.exit(main())

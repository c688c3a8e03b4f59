import sys

from gibbs_jax.cli import main

sys.exit(main())

"""verl's workers import this first. Where TRL can be found, verl 0.9.1 imports a class that TRL 1.20 lacks."""

import sys

sys.modules["trl"] = None

"""Every Python process of a job loads this at its start, because relume puts its folder first on PYTHONPATH.

Any version of Python may do so, even 2.7, which is why there is no function here to annotate.
"""

import os
import sys

try:
    if sys.hexversion >= 0x03080000:
        __import__("relume_hooks").watch_imports()
except Exception as error:
    sys.stderr.write("relume: this process cannot be saved or resumed: " + repr(error) + "\n")

here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]

# The user's or the distribution's sitecustomize runs now, and takes the place of this one.
this_module = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as error:
    if not str(error).rstrip("'").endswith("sitecustomize"):
        raise
    sys.modules["sitecustomize"] = this_module

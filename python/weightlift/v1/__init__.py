"""Finds the stubs that a user has generated from the API's proto files, anywhere on `sys.path`.

protoc puts them in weightlift/v1, a folder that this package would otherwise hide.
"""

import os
import sys

__path__ = [os.path.join(os.path.abspath(folder), "weightlift", "v1") for folder in sys.path]

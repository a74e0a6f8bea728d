"""Gives the tests, and every interpreter that they start, the sanitized extension and no PyTorch."""

import importlib.util
import os
import sys
from importlib.machinery import PathFinder


class Finder(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name == "halfbyte._core":
            return importlib.util.spec_from_file_location(name, os.environ["HALFBYTE_SANITIZED_CORE"])
        return None if name == "torch" else super().find_spec(name, path, target)


sys.meta_path[sys.meta_path.index(PathFinder)] = Finder

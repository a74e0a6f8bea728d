"""Gives the tests, and every interpreter that they start, the sanitized extension and no PyTorch."""

import importlib.util
import os
import sys


class Finder:
    @staticmethod
    def find_spec(name, _path, _target=None):
        if name == "torch":
            raise ModuleNotFoundError("the sanitized tests run without torch", name=name)
        if name == "halfbyte._core":
            return importlib.util.spec_from_file_location(name, os.environ["HALFBYTE_SANITIZED_CORE"])
        return None


sys.meta_path.insert(0, Finder)

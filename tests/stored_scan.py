"""The `sitecustomize` of the hundreds of processes that tests start, which saves each 0.7 s.

As it is imported, transformers 5 reads the source of all its models twice, to list the names that they export. Here
a process takes that list from a file, which the test session has written with the same function.
"""

import os
import sys
from importlib.machinery import PathFinder, SourceFileLoader

FILE = "scan.pickle"


class Loader(SourceFileLoader):
    def exec_module(self, module):
        import pickle

        super().exec_module(module)
        scan = module.create_import_structure_from_path

        def stored(path):
            if not os.fspath(path).removesuffix("/__init__.py").endswith("/transformers/models"):
                return scan(path)
            with open(os.path.join(os.path.dirname(__file__), FILE), "rb") as file:
                return pickle.load(file)

        module.create_import_structure_from_path = stored


class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != "transformers.utils.import_utils":
            return None
        spec = PathFinder.find_spec(name, path)
        spec.loader = Loader(name, spec.origin)
        return spec


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, Finder)

"""The parts of gpumemd-run.

`plan`, `learning`, `spare` and `stacks` run in a rank before its script does. They import only the
standard library and each other, by relative names: hook/sitecustomize.py loads them without the
rest of gpumemd, which the script must be the first to import.
"""

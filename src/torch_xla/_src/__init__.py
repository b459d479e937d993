"""The implementation, which the public modules re-export. Nothing here imports a public module.

These are its layers, lowest first. Each imports only `_XLAC` and those listed before it, even inside a function.

    util < trees < config < runtime < data < cluster < diagnostics < capture < attention < composites
    < dynamo < export < spmd < checkpoint < patches < replay < marking < compile_api < callbacks
"""

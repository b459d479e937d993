# The build writes this module.
TORCH_VERSION: str
JAXLIB_VERSION: str
VERSION: str

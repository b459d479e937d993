site_name: Lazuli
site_description: A PyTorch backend for the xla device
site_dir: build/site
use_directory_urls: false  # So that the built pages also open from disk.
theme: readthedocs

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: README.md
  - Using the device:
      - Moving over: migrating.md
      - The execution model: execution.md
      - Other modes: modes.md
      - Branches and loops: control-flow.md
      - Autocast: autocast.md
      - Memory: memory.md
      - Scaling: scaling.md
      - Troubleshooting: troubleshooting.md
  - Kernels and hardware:
      - Composites and kernels: composites.md
      - Tutorial: tutorial.md
      - GPUs: gpu.md
      - Export and other hardware: export.md
      - For accelerator makers: vendors.md
  - Reference:
      - API: api.md
      - Performance: performance.md
      - Op coverage: coverage.md
  - Contributing:
      - Architecture: architecture.md
      - Development: development.md

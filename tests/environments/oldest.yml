# The oldest of everything that gpukit accepts, with conda-forge's PyTorch. The notebook packages are Colab's.
channels: [conda-forge]
dependencies:
  - python=3.11
  - pytorch=2.6.0=cpu*
  - numpy=1.26
  - pip
  - pip:
      - executing==2.0.1
      - ipykernel==6.17.1
      - ipython==7.34.0
      - ipywidgets==7.7.1
      - jupyter_client==7.4.9
      - traitlets==5.7.1
      - pluggy==1.0.0
      - pytest==7.4.4
      - pyyaml==6.0

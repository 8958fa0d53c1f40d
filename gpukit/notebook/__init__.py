"""The notebook side: the IPython extension, HTML, the ipywidgets panel and the comm to JupyterLab."""

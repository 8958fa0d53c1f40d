"""The kernel's side of the JupyterLab extension, which only draws and edits. `link.connect` is the way in."""

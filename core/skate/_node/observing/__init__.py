"""How a node tells observers what it is doing. Nothing here changes anything."""

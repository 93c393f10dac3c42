"""What a node needs besides, to be one of several.

`core.py` joins the parts that decide. `node.py` puts the network, files and drivers' socket around them.
"""

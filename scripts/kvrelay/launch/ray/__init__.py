"""`kvrelay serve --launcher ray`: workers on the nodes of a running Ray cluster."""

"""How ranks meet. Launchers, stores, MPI, `split` and `shrink` all end in `joining.join`."""

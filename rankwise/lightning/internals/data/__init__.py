"""Lightning's loops on split loaders."""

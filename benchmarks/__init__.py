"""Speed and memory, each as a ratio beside a peer in one run."""

"""What the tests share: a cluster, a hub, a browser, and ways to wait for them."""

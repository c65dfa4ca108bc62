"""The kinds that describe node pools, and the autoscalers that grow them."""

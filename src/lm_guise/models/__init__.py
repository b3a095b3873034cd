"""Whatever answers requests: local weights, the harness's back ends, servers and reward models."""

"""Networks derived from specs, with stacked parameters."""

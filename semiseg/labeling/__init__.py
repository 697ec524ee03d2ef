"""Annotation tools: reading their exports, packing a query for them, and importing what comes back."""

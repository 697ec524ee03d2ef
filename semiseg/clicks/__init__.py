"""Labelling by clicks: choosing points, keeping the answers, and the page that asks."""

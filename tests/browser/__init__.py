"""Tests in a real JupyterLab. It is a package so that its server stops when they end."""

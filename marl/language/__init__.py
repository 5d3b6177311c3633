"""Tools for studying what agents say."""

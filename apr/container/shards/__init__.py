"""A model stored as several .apr files: a head that lists its shards."""

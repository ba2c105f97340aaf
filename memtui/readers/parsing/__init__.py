"""JSON, tables, protobufs and trace events, as several producers write them."""

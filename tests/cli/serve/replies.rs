//! Tool calls and schemas, from the model's text to the client.

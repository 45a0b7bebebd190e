//! Tool calls and schemas, from the model's text to the client.

use serde_json::{Map, json};

use super::{CHAT, chat, reciting};

#[test]
fn the_server_outlives_a_long_chain_of_definitions() {
    let (server, _sandbox) = reciting(&[b"Yes"], "");
    let reference = |index: usize| json!({ "$ref": format!("#/$defs/d{index}") });
    let ask = |length: usize| {
        let link = |index| json!({ "type": "object", "properties": { "next": reference(index + 1) } });
        let mut definitions = Map::from_iter((0..length).map(|index| (format!("d{index}"), link(index))));
        definitions.insert(format!("d{length}"), json!({ "type": "null" }));
        let schema = json!({ "$ref": "#/$defs/d0", "$defs": definitions });
        let format = json!({ "type": "json_schema", "json_schema": { "name": "chain", "schema": schema } });
        server.post(CHAT, &chat(json!({ "response_format": format, "max_tokens": 4 })))
    };
    ask(250).refusal(400, &["nested too deeply"]);
    assert_eq!(ask(50).json()["usage"]["completion_tokens"], 4);
}

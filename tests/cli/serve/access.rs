//! Who is let in.

use serde_json::json;

use super::{CHAT, MESSAGES, Server, chat};
use crate::support::model::Model;
use crate::support::sandbox::Sandbox;
use crate::support::{assert_mentions, between};

#[test]
fn a_key_guards_all_but_the_page_and_the_probe() {
    let sandbox = Sandbox::new(&Model::small());
    sandbox.write("keys", "third\r\n\n");
    let server = Server::start(&sandbox, "--api-key first,second --api-key-file keys");
    assert!(server.address.starts_with("127.0.0.1:"));
    for path in ["/props", "/metrics", "/residency", "/v1/models"] {
        server.get(path).refusal(401, &["API key"]);
    }
    assert_eq!([server.get("/").status, server.get("/health").status], [200; 2]);
    let body = chat(json!({ "max_tokens": 1 })).to_string();
    for (header, status) in [
        (("authorization", "Bearer second"), 200),
        (("x-api-key", "third"), 200),
        (("authorization", "Bearer firs"), 401),
        (("authorization", "first"), 401),
        (("x-api-key", ""), 401),
    ] {
        assert_eq!(server.call("POST", CHAT, &[header], body.as_bytes()).status, status, "{header:?}");
    }
    assert_eq!(server.post(MESSAGES, &json!({})).refusal(401, &[])["type"], "error");
    sandbox.on_model("serve --port 0 --api-key=").fails(&["key is empty"]);
    let port = server.address.split_once(':').unwrap().1;
    sandbox.on_model(&format!("serve --port {port}")).fails(&[port, "--port"]);
}

#[test]
fn other_sites_are_kept_out_unless_they_are_invited() {
    let sandbox = Sandbox::new(&Model::small());
    let server = Server::start(&sandbox, "--cors-origins https://friend.example/");
    let body = chat(json!({ "max_tokens": 1 })).to_string();
    let from = |method, origin| {
        server.call(method, CHAT, &[("origin", origin), ("content-type", "text/plain")], body.as_bytes())
    };
    let own = format!("http://{}", server.address);
    assert_eq!(from("POST", &own).status, 200);
    for (method, status) in [("POST", 200), ("OPTIONS", 204)] {
        let response = from(method, "https://friend.example");
        assert_eq!(
            (response.status, response.header("access-control-allow-origin")),
            (status, Some("https://friend.example"))
        );
        for origin in ["https://other.example", "null", "https://friend.example.org"] {
            let response = from(method, origin);
            response.refusal(403, &["--cors-origins"]);
            assert_eq!(response.header("access-control-allow-origin"), None);
        }
    }
    // A site whose name has been pointed at loopback.
    server.call("GET", "/props", &[("host", "other.example:80")], b"").refusal(403, &["Host"]);
    assert_eq!(server.call("GET", "/props", &[("host", "localhost:80")], b"").status, 200);

    let page = server.get("/");
    let policy = page.header("content-security-policy").unwrap();
    assert_mentions(policy, &["default-src 'none'", "frame-ancestors 'none'"]);
    let nonce = between(policy, "script-src 'nonce-", "'");
    assert!(
        page.text.contains(&format!("<script nonce=\"{nonce}\">")) && !server.get("/").text.contains(nonce)
    );
}

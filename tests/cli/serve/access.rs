//! Who is let in.

use serde_json::json;

use super::{CHAT, MESSAGES, Server, chat};
use crate::support::model::Model;
use crate::support::needs::Need;
use crate::support::sandbox::Sandbox;
use crate::support::{assert_mentions, between, bundle, project_path};

#[test]
fn a_key_guards_all_but_the_page_and_the_probe() {
    let sandbox = Sandbox::new(&Model::small());
    sandbox.write("keys", "third\r\n\n");
    let server = Server::start(&sandbox, "--api-key first,second --api-key-file keys");
    assert!(server.address.starts_with("127.0.0.1:"));
    for path in ["/props", "/metrics", "/residency", "/v1/models"] {
        server.get(path).refusal(401, &["API key"]);
    }
    assert_eq!(["/", "/page/main.js", "/health"].map(|path| server.get(path).status), [200; 3]);
    server.get("/page/other.js").refusal(401, &["API key"]);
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
        page.text.contains(&format!("<script nonce=\"{nonce}\"")) && !server.get("/").text.contains(nonce)
    );
}

#[test]
fn each_file_of_the_page_is_served_with_its_type() {
    if bundle().is_some() {
        return Need::Checkout.skip();
    }
    let sandbox = Sandbox::new(&Model::small());
    let server = Server::start(&sandbox, "");
    let folder = std::fs::read_dir(project_path("src/server/page")).unwrap();
    let names = folder.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    for name in names.filter(|name| name != "index.html") {
        let file = server.get(&format!("/page/{name}"));
        let kind = if name.ends_with(".css") { "text/css" } else { "text/javascript" };
        assert_eq!(file.status, 200, "{name}");
        assert_mentions(file.header("content-type").unwrap(), &[kind]);
    }
}

fn status_with_key(server: &Server, key: &str) -> u16 {
    server.call("GET", "/props", &[("x-api-key", key)], b"").status
}

#[test]
fn a_comment_in_a_key_file_is_no_key() {
    let sandbox = Sandbox::new(&Model::small());
    let text = "\u{FEFF}# keys for ops, ci\r\n#sk-revoked\r\n  # sk-old\r\n\r\n sk-one \r\nsk-two # Zoë's, ci\r\na,b";
    let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (bytes, flags) in [(text.as_bytes(), "--api-key-file keys"), (&utf16, "LLAMA_ARG_API_KEY_FILE=keys")]
    {
        sandbox.write("keys", bytes);
        let server = Server::start(&sandbox, flags);
        assert_eq!(["sk-one", "sk-two", "a,b"].map(|key| status_with_key(&server, key)), [200; 3], "{flags}");
        for key in ["", "ci", "#sk-revoked", "sk-revoked", "# sk-old", "# keys for ops", "a"] {
            assert_eq!(status_with_key(&server, key), 401, "{key}");
        }
    }
}

#[test]
fn a_key_that_could_never_be_sent_stops_the_start_and_is_not_shown() {
    let sandbox = Sandbox::new(&Model::small());
    for (text, parts) in [
        ("good\nsecret-clé\n", ["line 2 of keys", "no header can carry"]),
        ("good\nsecret\rother\n", ["line 2 of keys", "carriage return"]),
        ("secret\x07", ["line 1 of keys", "no header can carry"]),
        ("secret #mine", ["line 1 of keys", "comment"]),
        ("# secret\n\n", ["keys holds no key", "each line"]),
    ] {
        sandbox.write("keys", text);
        assert!(!sandbox.on_model("serve --port 0 --api-key-file keys").fails(&parts).contains("secret"));
    }
    sandbox.on_model("serve --port 0 LLAMA_API_KEY=clé").fails(&["no header can carry"]);
    sandbox.on_model("serve --port 0 LLAMA_ARG_API_KEY_FILE=absent").fails(&["absent"]);
}

#[test]
fn keys_come_from_variables_unless_their_flag_is_given() {
    let sandbox = Sandbox::new(&Model::small());
    sandbox.write("keys", "filed");
    for (flags, expected) in [
        (r#"LLAMA_API_KEY=set,"a,b" --api-key-file keys"#, [200, 200, 200, 401]),
        ("LLAMA_API_KEY=set --api-key typed", [401, 401, 401, 200]),
    ] {
        let server = Server::start(&sandbox, flags);
        assert_eq!(
            ["set", "a,b", "filed", "typed"].map(|key| status_with_key(&server, key)),
            expected,
            "{flags}"
        );
    }
}

#[test]
fn pages_on_localhost_may_be_invited_and_containers_need_no_invitation() {
    let sandbox = Sandbox::new(&Model::small());
    let server =
        Server::start(&sandbox, "--cors-origins localhost --cors-methods POST --cors-headers x-api-key");
    for origin in ["http://localhost:5173", "https://localhost", "http://127.0.0.1:3000", "http://[::1]:3000"]
    {
        let response = server.call("OPTIONS", CHAT, &[("origin", origin)], b"");
        let allowed = ["origin", "methods", "headers", "credentials"]
            .map(|name| response.header(&format!("access-control-allow-{name}")));
        assert_eq!(allowed, [origin, "POST", "x-api-key", "true"].map(Some));
    }
    for origin in ["http://localhost.example", "http://example.org/localhost", "localhost", "null"] {
        server.call("GET", "/props", &[("origin", origin)], b"").refusal(403, &["--cors-origins"]);
    }
    for (host, status) in [
        ("host.docker.internal:8080", 200),
        ("host.containers.internal", 200),
        ("localhost.:8080", 200),
        ("host.docker.internal.example", 403),
    ] {
        assert_eq!(server.call("GET", "/props", &[("host", host)], b"").status, status, "{host}");
    }

    let open = Server::start(&sandbox, "--cors-origins *");
    let response = open.call("GET", "/props", &[("origin", "https://any.example")], b"");
    assert_eq!(response.header("access-control-allow-origin"), Some("https://any.example"));
    assert_eq!(response.header("access-control-allow-credentials"), None);
}

#[test]
fn a_prefix_moves_every_route_and_the_key_still_guards_them() {
    let sandbox = Sandbox::new(&Model::small());
    let server = Server::start(&sandbox, "--api-prefix llm/ --api-key sesame");
    let status = |path| server.get(path).status;
    assert_eq!(["/llm", "/llm/", "/llm/health?probe", "/llm/props"].map(status), [200, 200, 200, 401]);
    assert_eq!(["/", "/health", "/props", "/llmhealth"].map(status), [404; 4]);
    let body = chat(json!({ "max_tokens": 1 })).to_string();
    assert_eq!(
        server.call("POST", "/llm/v1/messages", &[("x-api-key", "sesame")], body.as_bytes()).status,
        200
    );
    assert_eq!(server.post("/llm/v1/messages", &json!({})).refusal(401, &[])["type"], "error");

    let server = Server::start(&sandbox, "--no-webui");
    assert_eq!(["/", "/page/main.js", "/health"].map(|path| server.get(path).status), [404, 404, 200]);
}

#[test]
fn a_key_in_llama_cpps_config_is_not_passed_over_in_silence() {
    let sandbox = Sandbox::new(&Model::small());
    sandbox.write("config/llama.cpp/config.ini", "api-key = sesame\n");
    sandbox
        .on_model("serve --port 0 XDG_CONFIG_HOME=config APPDATA=config")
        .start()
        .wait_for("config.ini is not read");
    let server = Server::start(&sandbox, "--models-preset config/llama.cpp/config.ini");
    assert_eq!(["", "sesame"].map(|key| status_with_key(&server, key)), [401, 200]);
}

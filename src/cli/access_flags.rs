//! The flags that say who may call the server, and the reading of API keys.

use std::path::PathBuf;

use axum::http::HeaderValue;

use super::input;
use super::values::csv;
use crate::error::{Result, fail};
use crate::server::Access;
use crate::size::MIB;

const MAX_FILE_BYTES: u64 = 16 * MIB;
/// This leaves room for a request's other headers.
const MAX_KEY_BYTES: usize = 8192;

#[derive(clap::Args)]
pub struct AccessFlags {
    /// Requests must have one of these keys [default: $LLAMA_API_KEY]
    #[arg(long, value_name = "KEY[,KEY…]")]
    api_key: Vec<String>,
    /// A file with one on each line; # begins a comment
    #[arg(long, value_name = "PATH")]
    api_key_file: Vec<PathBuf>,
    /// Other sites whose pages may call the server, as in https://chat.example; localhost is any port; * is all
    #[arg(long, value_name = "ORIGIN[,ORIGIN…]", value_delimiter = ',')]
    cors_origins: Vec<String>,
    /// The methods that those pages may use
    #[arg(long, value_name = "LIST", default_value = "GET, POST", value_parser = HeaderValue::from_str, help_heading = "Access")]
    cors_methods: HeaderValue,
    /// The headers that they may send
    #[arg(long, value_name = "LIST", default_value = "*", value_parser = HeaderValue::from_str, help_heading = "Access")]
    cors_headers: HeaderValue,
    /// Let them send cookies [default: unless it is * that lets them in]
    #[arg(long, help_heading = "Access")]
    cors_credentials: bool,
    /// Do not
    #[arg(long, help_heading = "Access")]
    no_cors_credentials: bool,
    /// Put all routes under this path, as in /llm
    #[arg(long, value_name = "PATH", value_parser = prefix, help_heading = "Access")]
    api_prefix: Option<String>,
    /// Do not serve the page (also --no-webui)
    #[arg(long, help_heading = "Access")]
    no_ui: bool,
}

fn prefix(text: &str) -> Result<String, &'static str> {
    if !text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/-._~%:@+".contains(&byte)) {
        return Err("write a path of letters, digits and slashes, as in /llm");
    }
    Ok(text.split('/').filter(|part| !part.is_empty()).flat_map(|part| ["/", part]).collect())
}

impl AccessFlags {
    pub fn access(&self) -> Result<Access> {
        let origins = self.cors_origins.iter().map(|origin| origin.trim().trim_end_matches('/'));
        let origins: Vec<_> = origins.filter(|origin| !origin.is_empty()).map(String::from).collect();
        let is_word =
            |origin: &str| ["*", "localhost", "null"].iter().any(|word| word.eq_ignore_ascii_case(origin));
        for origin in origins.iter().filter(|origin| !origin.contains("://") && !is_word(origin)) {
            tracing::warn!(
                "no page has the origin {origin:?}; give --cors-origins its scheme too, as in https://"
            );
        }
        Ok(Access {
            keys: keys(&self.api_key, &self.api_key_file)?,
            prefix: self.api_prefix.clone().unwrap_or_default(),
            has_page: !self.no_ui,
            origins,
            methods: self.cors_methods.clone(),
            // To a browser, `*` does not include `Authorization`.
            headers: Some(self.cors_headers.clone()).filter(|headers| headers != "*"),
            credentials: (self.cors_credentials || self.no_cors_credentials).then_some(self.cors_credentials),
        })
    }
}

/// All keys from these lists and files. No message shows a key.
fn keys(lists: &[String], files: &[PathBuf]) -> Result<Vec<String>> {
    let mut keys = Vec::new();
    for list in lists {
        // A list with several lines comes from `$(cat keys.txt)`, and is read as that file would be.
        let is_file = list.trim().contains('\n');
        for text in if is_file { vec![list.clone()] } else { csv(list) } {
            add_lines(&text, &|_| "an API key".into(), is_file, &mut keys)?;
        }
    }
    for path in files {
        let text = input::read_small_text(path, MAX_FILE_BYTES)?;
        add_lines(
            &text,
            &|number| format!("the key on line {number} of {}", path.display()),
            true,
            &mut keys,
        )?;
    }
    // An unset variable in a script, or a file of revoked keys, must not leave the server open.
    match files.first() {
        _ if !keys.is_empty() => Ok(keys),
        Some(path) => fail!(Input, "{} holds no key; write one on each line", path.display()),
        None if !lists.is_empty() => {
            fail!(Input, "the API key is empty; give one, or drop the flag to serve without")
        }
        None => Ok(keys),
    }
}

/// Adds the key on each line. `name` says in a message which key a line number stands for.
fn add_lines(
    text: &str,
    name: &dyn Fn(usize) -> String,
    is_file: bool,
    keys: &mut Vec<String>,
) -> Result<()> {
    for (number, line) in (1..).zip(text.lines().map(str::trim)) {
        // Where a comment ends would be a guess.
        if line.contains('\r') {
            fail!(
                Input,
                "{} has a carriage return, which no header can carry; end lines with LF or CRLF",
                name(number)
            );
        }
        let key = match line.split_whitespace().collect::<Vec<_>>()[..] {
            [] => continue,
            _ if !is_file => line,
            [first, ..] if first.starts_with('#') => continue,
            [key, "#", ..] => key,
            ref words if words.iter().any(|word| word.starts_with('#')) => {
                fail!(Input, "{} may end in a comment; put that on a line of its own", name(number))
            }
            _ => line,
        };
        if !key.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
            fail!(Input, "{} has a character that no header can carry; use printable ASCII", name(number));
        } else if key.len() > MAX_KEY_BYTES {
            fail!(
                Input,
                "{} is longer than the limit of {MAX_KEY_BYTES} bytes; use a shorter one",
                name(number)
            );
        } else if is_file && key.contains(',') {
            tracing::warn!("{} has a comma, which is a part of it; give each key its own line", name(number));
        }
        keys.push(key.into());
    }
    Ok(())
}

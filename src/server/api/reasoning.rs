//! Whether and how much the model reasons. Each API has its own fields for that, and clients mix them, so all are read
//! on every route.

use serde_json::{Value, json};

use super::Fields;
use crate::server::failure::{Outcome, refuse};
use crate::session::RequestOptions;

pub fn read(fields: &mut Fields, options: &mut RequestOptions) -> Outcome<()> {
    let mut thinking = switch_or_object(fields, "thinking")?;
    let mut reasoning = switch_or_object(fields, "reasoning")?;

    let mut is_enabled =
        fields.take("enable_thinking")?.or(reasoning.take("enabled")?).or(thinking.take("enabled")?);
    match thinking.take::<String>("type")?.as_deref() {
        None => {}
        Some("enabled") => is_enabled = Some(true),
        // Anthropic's SDK also sends `disabled` to a model that lacks `between_tools`.
        Some("disabled" | "between_tools") => is_enabled = Some(false),
        // This leaves it to the model, and so does not overrule a server on which reasoning is off.
        Some("adaptive" | "auto") if options.template_variables.contains_key("enable_thinking") => {}
        Some("adaptive" | "auto") => is_enabled = is_enabled.or(Some(true)),
        Some(other) => refuse!("`thinking.type` is {other:?} but must be enabled, disabled or adaptive"),
    }
    if let Some(is_enabled) = is_enabled {
        options.set_reasoning(is_enabled);
    }
    if let Some(effort) = fields.take::<String>("reasoning_effort")?.or(reasoning.take("effort")?) {
        set_effort(&effort, options);
    }

    let budget =
        fields.take_any::<i64>(&["reasoning_budget_tokens", "thinking_budget_tokens", "thinking_budget"])?;
    // A negative number means that there is no limit.
    if let Some(tokens) = thinking.take("budget_tokens")?.or(reasoning.take("max_tokens")?).or(budget) {
        options.reasoning_budget = tokens.try_into().ok();
    }
    if let Some(message) = fields.take("reasoning_budget_message")? {
        options.reasoning_budget_message = message;
    }
    Ok(())
}

/// Takes an object, for which `true` or `false` may stand as the value of its field `enabled`.
fn switch_or_object(fields: &mut Fields, key: &str) -> Outcome<Fields> {
    if let Some(is_enabled) = fields.peek(key).and_then(Value::as_bool) {
        fields.set(key, json!({ "enabled": is_enabled }));
    }
    fields.object(key)
}

pub fn set_effort(effort: &str, options: &mut RequestOptions) {
    match effort {
        "" => {}
        "none" => {
            options.template_variables.shift_remove("reasoning_effort");
            options.set_reasoning(false);
        }
        _ => options.set_reasoning_effort(effort),
    }
}

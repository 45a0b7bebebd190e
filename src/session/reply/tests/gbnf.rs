//! Replies within a grammar in GBNF.

use super::*;

fn with_grammar(grammar: &str) -> RequestOptions {
    RequestOptions { grammar: Some(grammar.into()), max_tokens: 20_000, ..greedy() }
}

impl ReplyFactory {
    /// Whether the grammar lets a model write exactly these tokens, and then end.
    fn accepts(&self, grammar: &str, script: &[u32]) -> bool {
        let mut reply = self.start(with_grammar(grammar), &[], None).unwrap();
        for token in script.iter().map(Some).chain([None]) {
            let next = reply.advance(Logits::All(&self.wanting(token)), &mut Vec::new()).unwrap();
            if reply.last_token() != token.copied() {
                return false;
            }
            if next == Next::End(FinishReason::End) {
                return reply.generated_tokens() >= script.len();
            }
        }
        false
    }
}

#[test]
fn a_grammar_accepts_the_strings_that_it_would_without_a_lexer() {
    let factory = factory("Qwen XML", true);
    let cases: &[(&str, &[&str], &[&str])] = &[
        (r#"root ::= [a-z]+ "s""#, &["cats", "ss"], &["s", "cat"]),
        (r#"root ::= "a" "bc" | "ab" "x""#, &["abc", "abx"], &["ab", "abcx"]),
        (r#"root ::= [0-9]{2,3} [0-9]{ 2 } "x"{1,}"#, &["1234x", "12345xx"], &["123x", "123456x", "1234"]),
        (r#"root ::= "(" root ")" root |"#, &["", "(())()"], &["(()", ")("]),
        (r#"root ::= "a" ("," root)? | "b" root"#, &["a", "a,ba,a"], &["a,", "b"]),
        (r#"root ::= root "+" "1" | "1""#, &["1+1+1"], &["+1"]),
        (r#"root ::= "ab"* "a"? .{0}"#, &["ababa", ""], &["abb"]),
        (r#"root ::= [^a-y\]"] [+-] [\--/] ."#, &["z-.\n", "é+/日"], &["a-.x", "]-.x", "z,.x"]),
        (r#"root ::= "\x41\u00e9\U0001F600\t\"\\/#" [ぁ-ゟ\uD800-\uDFFF]"#, &["Aé😀\t\"\\/#の"], &["Aé"]),
        (
            "\u{FEFF}# A list\r\nroot ::=\r\n  (\r\n a-1 # one\r\n | \"b\"\r\n)+\r\n\r\na-1 ::= \"a\" |\r\n \"c\"",
            &["abc"],
            &[""],
        ),
        ("root ::= \"a\"\nroot ::= \"b\"\n  | \"c\"", &["b", "c"], &["a"]),
        (
            "root ::= <think> !</think>* </think> \"x\"",
            &["<think>a <tool_call></think>x"],
            &["<think>a", "x"],
        ),
        ("root ::= !<think> \"a\" | <s> \"b\"", &["<s>a", "<s>b", "1a"], &["<think>a", "1b"]),
    ];
    for (grammar, accepted, rejected) in cases {
        for (texts, expected) in [(accepted, true), (rejected, false)] {
            for text in *texts {
                assert_eq!(factory.accepts(grammar, &factory.ids(text)), expected, "{grammar}: {text:?}");
            }
        }
    }
    assert!(factory.accepts("root ::= <[40]> !<[40]>", &[40, 41]));
    assert!(!factory.accepts("root ::= <[40]> !<[40]>", &[40, 40]));
    assert!(factory.accepts(&format!("root ::= {}", "[a-z ]? ".repeat(300)), &factory.ids("a b")));
    // As right recursion, this would pass llguidance's limit on the items of a row.
    assert!(factory.accepts("root ::= ([0-9] root)? | [(] root [)]", &factory.ids(&"1".repeat(6000))));
    // So would all the ways to divide this text, if a parser followed them.
    assert!(factory.accepts("root ::= ([0-9]+ [ ]?)+", &factory.ids(&"1".repeat(6000))));
}

/// One expression in GBNF and as a regex.
fn expression() -> impl Strategy<Value = (String, String)> {
    let leaves = [(r#""a""#, "a"), (r#""ab""#, "ab"), (r#""ba""#, "ba"), ("[ab]", "[ab]"), (r#""""#, "")];
    let leaf =
        proptest::sample::select(leaves.to_vec()).prop_map(|(gbnf, regex)| (gbnf.into(), regex.into()));
    leaf.prop_recursive(4, 12, 2, |inner: BoxedStrategy<(String, String)>| {
        let suffix = proptest::sample::select(vec!["", "", "*", "+", "?", "{2}", "{1,3}", "{2,}"]);
        (inner.clone(), inner, any::<bool>(), suffix).prop_map(|(left, right, is_choice, suffix)| {
            let bar = if is_choice { "|" } else { "" };
            (
                format!("({} {bar} {}){suffix}", left.0, right.0),
                format!("({}{bar}{}){suffix}", left.1, right.1),
            )
        })
    })
}

#[test]
fn random_grammars_agree_with_their_regexes() {
    let factory = factory("Qwen XML", false);
    let cases = crate::needs::sample_count(60);
    let config = ProptestConfig { cases, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() };
    proptest!(config, |((gbnf, regex) in expression(), texts in vec("[ab]{0,6}", 8))| {
        let regex = regex_automata::meta::Regex::new(&format!("^(?:{regex})$")).unwrap();
        for text in texts {
            // With recursion, a grammar is translated in another way.
            for grammar in [format!("root ::= {gbnf}"), format!("root ::= {gbnf} | [(] root [)]")] {
                let accepts = factory.accepts(&grammar, &factory.ids(&text));
                prop_assert_eq!(accepts, regex.is_match(&text), "{}: {:?}", grammar, text);
            }
        }
    });
}

#[test]
fn a_grammar_comes_after_reasoning_only_if_the_prompt_has_opened_that() {
    let factory = factory("Qwen XML", true);
    let say = |grammar: &str, prompt: &str, text: &str| {
        let outcome = factory.follow(with_grammar(grammar), prompt, &factory.ids(text));
        [outcome.reasoning, outcome.content]
    };
    assert_eq!(say(r#"root ::= " yes\n""#, "</think>\n\n", " yes\n"), ["", " yes\n"]);
    assert_eq!(say(r#"root ::= "yes""#, "", "<think>"), ["", "yes"]);
    assert_eq!(say(r#"root ::= "yes""#, "<think>\n", "Hm.</think>\n\nno"), ["Hm.", "yes"]);
    assert_eq!(say("root ::= [0-9]*", "<think>\n", "Hm.</think>\n\n12"), ["Hm.", "12"]);
    assert_eq!(say(r#"root ::= "Hm</think>yes""#, "<think>\n", "no"), ["Hm", "yes"]);

    let factory = super::factory("gpt-oss", true);
    let script = factory.ids("<|channel|>analysis<|message|>Hm.<|end|>");
    let outcome = factory.follow(with_grammar(r#"root ::= "yes""#), "", &script);
    assert_eq!([outcome.reasoning, outcome.content], ["Hm.", "yes"]);
}

#[test]
fn a_wrong_grammar_is_refused_with_its_place() {
    let factory = factory("Qwen XML", false);
    for (grammar, expected) in [
        ("root ::= a\n\na ::= \"é\" b", "line 3, column 11: the rule `b` is not defined"),
        ("start ::= \"a\"", "no rule `root`"),
        ("root ::= \"a\"\n  \"b\"", "line 2, column 3: a rule must begin"),
        ("root ::= (\"a\"\n", "line 1, column 10: this parenthesis is not closed"),
        ("root ::= [a-", "this [ is not closed"),
        ("root ::= 'a'", "text needs double quotes"),
        ("root ::= [\\d]", "column 11: the escapes are"),
        ("root ::= \"\\x4\"", "2 hexadecimal digits"),
        ("root ::= \"a\"{3,2}", "a repetition is written as"),
        ("root ::= <nothing>", "column 10: <nothing> is not one token"),
        ("root ::= <[99999]>", "is not one token"),
        ("root ::= \"a\" root", "no text fits"),
        (&format!("root ::= {}", "(".repeat(100_000)), "groups are inside each other"),
        (&format!("root ::= .{}", "*".repeat(100_000)), "too many repetitions"),
        (&format!("root ::= \"{}\"", "a".repeat(200_000)), "too large"),
        (&"#".repeat(300_000), "larger than the limit"),
    ] {
        let message = factory.refusal(with_grammar(grammar));
        assert!(message.contains(expected), "{message}");
    }
    let with_schema = RequestOptions { schema: Some(json!({})), ..with_grammar("root ::= .") };
    assert!(factory.refusal(with_schema).contains("cannot both"));
}

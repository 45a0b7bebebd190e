//! The shape of the table of llama.cpp's flags, and the ways to look one up. The rows are in [`rows`](super::rows).

use super::rows::SECTIONS;

/// Flags of one subject, which have one heading in `docs/flags.md`.
pub struct Section {
    #[cfg_attr(not(test), expect(dead_code, reason = "a test writes the docs"))]
    pub title: &'static str,
    pub scope: Scope,
    pub flags: &'static [Flag],
}

/// The subcommands that a section's flags are meant for. No other reads their variables.
#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    All,
    RunAndServe,
    /// `serve` refuses the ones that work in `run`, since its answers would not be what they ask for.
    Run,
    Serve,
}

/// One of llama.cpp's options.
pub struct Flag {
    pub positive: Form,
    /// The opposite of a switch, such as `--no-warmup` for `--warmup`.
    pub negative: Option<Form>,
    /// Its environment variables, between spaces. The first that is set counts.
    pub variables: &'static str,
}

pub struct Form {
    /// The spellings, and then a word for each value, in brackets if the value may be left out. A spelling that ends
    /// in `*` is a prefix.
    pub usage: &'static str,
    pub handling: Handling,
}

#[derive(Clone, Copy)]
pub enum Handling {
    /// It works: one of its long spellings is a flag of preheat's.
    Own,
    /// It works as this flag of preheat's, which may have a value after `=`.
    As(&'static str),
    /// It asks for information, and then nothing else on the line counts.
    Query(Query),
    /// It asks for what preheat does unless it is told otherwise.
    Usual,
    /// It cannot change the result, and is dropped with a notice that gives this reason.
    Ignore(&'static str),
    /// It is refused with this remedy, unless its value is neutral.
    Refuse(&'static str, Neutral),
}

#[derive(Clone, Copy)]
pub struct Query {
    /// The spelling that preheat has.
    pub flag: &'static str,
    /// Whether it asks about the subcommand, and not about the program.
    pub is_of_subcommand: bool,
}

/// The values with which a flag changes nothing in llama.cpp. An empty value is always one of them.
#[derive(Clone, Copy)]
pub enum Neutral {
    Never,
    Equal(f64),
    AtMost(f64),
    Below(f64),
    Words(&'static [&'static str]),
}

impl Neutral {
    pub fn includes(self, value: &str) -> bool {
        let number = value.trim().parse().unwrap_or(f64::NAN);
        value.is_empty()
            || match self {
                Self::Never => false,
                Self::Equal(bound) => number == bound,
                Self::AtMost(bound) => number <= bound,
                Self::Below(bound) => number < bound,
                Self::Words(words) => words.contains(&value),
            }
    }
}

/// How many values follow a flag.
#[derive(Clone, Copy, PartialEq)]
pub enum Arity {
    Exactly(usize),
    /// One, if the next argument can be one.
    Optional,
}

pub const fn flag(usage: &'static str, variables: &'static str, handling: Handling) -> Flag {
    Flag { positive: Form { usage, handling }, negative: None, variables }
}

impl Flag {
    /// Adds the negative form of a switch.
    pub const fn or(self, usage: &'static str, handling: Handling) -> Self {
        Self { negative: Some(Form { usage, handling }), ..self }
    }

    /// Its first spelling, which no other flag has.
    pub fn id(&self) -> &'static str {
        self.positive.names().next().unwrap_or_default()
    }

    pub fn form(&self, is_positive: bool) -> Option<&Form> {
        if is_positive { Some(&self.positive) } else { self.negative.as_ref() }
    }

    /// Its variables, each with whether it is positive, and those that win first. As in llama.cpp, a switch with a
    /// negative form has a `LLAMA_ARG_NO_X` for each `LLAMA_ARG_X`.
    pub fn variables(&self) -> impl Iterator<Item = (String, bool)> {
        let positives = self.variables.split_whitespace();
        let stems = positives.clone().filter(|_| self.negative.is_some());
        let stems = stems.filter_map(|name| name.strip_prefix("LLAMA_ARG_"));
        let negatives = stems.map(|stem| (format!("LLAMA_ARG_NO_{stem}"), false));
        negatives.chain(positives.map(|name| (name.to_owned(), true)))
    }
}

impl Form {
    pub fn names(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.usage.split(' ').filter(|word| word.starts_with('-'))
    }

    pub fn arity(&self) -> Arity {
        match self.usage.ends_with(']') {
            true => Arity::Optional,
            false => Arity::Exactly(self.usage.split(' ').count() - self.names().count()),
        }
    }

    fn is_named(&self, name: &str) -> bool {
        self.names().any(|own| own.strip_suffix('*').map_or(own == name, |prefix| name.starts_with(prefix)))
    }
}

/// One form of a flag in the table.
#[derive(Clone, Copy)]
pub struct Entry {
    pub scope: Scope,
    pub flag: &'static Flag,
    pub form: &'static Form,
    pub is_positive: bool,
}

impl Entry {
    /// The other form of a switch, if it has one.
    pub fn opposite(self) -> Option<Self> {
        let is_positive = !self.is_positive;
        Some(Self { form: self.flag.form(is_positive)?, is_positive, ..self })
    }
}

/// The positive form of each flag.
pub fn flags() -> impl Iterator<Item = Entry> {
    SECTIONS.iter().flat_map(|section| {
        let scope = section.scope;
        section.flags.iter().map(move |flag| Entry { scope, flag, form: &flag.positive, is_positive: true })
    })
}

/// Each form of each flag.
pub fn entries() -> impl Iterator<Item = Entry> {
    flags().flat_map(|entry| [Some(entry), entry.opposite()]).flatten()
}

pub fn find(name: &str) -> Option<Entry> {
    entries().find(|entry| entry.form.is_named(name))
}

pub fn find_variable(name: &str) -> Option<Entry> {
    entries().find(|entry| entry.flag.variables().any(|own| own == (name.to_owned(), entry.is_positive)))
}

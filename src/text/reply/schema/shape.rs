//! One alternative of a schema: the conditions on a value, with no union or reference left among them.

use std::rc::Rc;

use serde_json::Value;

use super::Term;

/// A set of JSON's types.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Types(u8);

impl Types {
    pub const NONE: Self = Self(0);
    pub const NULL: Self = Self(1);
    pub const BOOLEAN: Self = Self(2);
    pub const INTEGER: Self = Self(4);
    /// The numbers that are not integers.
    pub const FRACTION: Self = Self(8);
    pub const NUMBER: Self = Self(4 | 8);
    pub const STRING: Self = Self(16);
    pub const ARRAY: Self = Self(32);
    pub const OBJECT: Self = Self(64);
    pub const ALL: Self = Self(127);

    /// The types that the keyword `type` names. Gemini's capitals and Python's names are common in tools' schemas.
    pub fn named(names: &Value) -> Option<Self> {
        if let Some(names) = names.as_array() {
            return names.iter().try_fold(Self::NONE, |types, name| Some(types.or(Self::named(name)?)));
        }
        Some(match &names.as_str()?.to_ascii_lowercase()[..] {
            "null" => Self::NULL,
            "boolean" | "bool" => Self::BOOLEAN,
            "integer" | "int" => Self::INTEGER,
            "number" | "float" => Self::NUMBER,
            "string" | "str" => Self::STRING,
            "array" | "list" | "tuple" => Self::ARRAY,
            "object" | "dict" => Self::OBJECT,
            "any" => Self::ALL,
            _ => return None,
        })
    }

    pub fn of(value: &Value) -> Self {
        match value {
            Value::Null => Self::NULL,
            Value::Bool(_) => Self::BOOLEAN,
            Value::Number(number) if number.as_f64().is_some_and(|number| number.fract() == 0.0) => {
                Self::INTEGER
            }
            Value::Number(_) => Self::FRACTION,
            Value::String(_) => Self::STRING,
            Value::Array(_) => Self::ARRAY,
            Value::Object(_) => Self::OBJECT,
        }
    }

    pub fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn and(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub const fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.and(other) != Self::NONE
    }
}

/// The least and the most characters, items or members.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Counts {
    pub min: usize,
    pub max: usize,
}

impl Counts {
    /// No reply is this long, so a count from here on is no limit.
    pub const UNLIMITED: usize = 1 << 30;
    pub const ANY: Self = Self { min: 0, max: Self::UNLIMITED };

    pub fn contains(self, count: usize) -> bool {
        (self.min..=self.max).contains(&count)
    }

    /// The counts that are left for the rest, after this many.
    pub fn after(self, count: usize) -> Self {
        let max = if self.max == Self::UNLIMITED { self.max } else { self.max.saturating_sub(count) };
        Self { min: self.min.saturating_sub(count), max }
    }

    /// The counts as a regex or Lark writes them after what is repeated.
    pub fn suffix(self) -> String {
        match self {
            Self::ANY => "*".into(),
            Self { min, max: Self::UNLIMITED } => format!("{{{min},}}"),
            Self { min, max } => format!("{{{min},{max}}}"),
        }
    }
}

/// Each condition holds only for the values of its own type.
#[derive(Clone)]
pub struct Shape<'a> {
    pub types: Types,
    /// The values that are allowed, if they are listed.
    pub constants: Option<Rc<[&'a Value]>>,
    /// Values that are not allowed. None is an object or an array.
    pub excluded: Vec<&'a Value>,
    /// The least and the greatest number, both included.
    pub range: [f64; 2],
    pub length: Counts,
    pub item_count: Counts,
    pub member_count: Counts,
    /// The last schema that limited the number of members, for messages.
    pub counted_by: &'a Value,
    /// The keywords that only a grammar can make sense of, such as `pattern`, each with its schema.
    pub deferred: Vec<(&'a str, Term<'a>)>,
    /// The schemas that describe an array's items.
    pub arrays: Vec<&'a Value>,
    /// The schemas that describe an object's members.
    pub objects: Vec<&'a Value>,
    pub required: Vec<&'a str>,
    /// Further conditions on the members with these keys.
    pub members: Vec<(&'a str, Term<'a>)>,
}

impl<'a> Shape<'a> {
    pub fn new(types: Types) -> Self {
        Self {
            types,
            constants: None,
            excluded: Vec::new(),
            range: [f64::NEG_INFINITY, f64::INFINITY],
            length: Counts::ANY,
            item_count: Counts::ANY,
            member_count: Counts::ANY,
            counted_by: &Value::Null,
            deferred: Vec::new(),
            arrays: Vec::new(),
            objects: Vec::new(),
            required: Vec::new(),
            members: Vec::new(),
        }
    }

    /// The fuel that a copy takes.
    pub fn weight(&self) -> usize {
        let short = self.excluded.len() + self.arrays.len() + self.objects.len() + self.required.len();
        40 + short + 2 * (self.deferred.len() + self.members.len())
    }

    /// The types that are left once the constants are taken into account.
    pub fn value_types(&self) -> Types {
        let Some(constants) = &self.constants else { return self.types };
        constants.iter().fold(Types::NONE, |types, value| types.or(Types::of(value))).and(self.types)
    }

    /// The schemas in which one of the deferred keywords stands.
    pub fn with(&self, keyword: &str) -> impl Iterator<Item = Term<'a>> {
        self.deferred.iter().filter(move |(name, _)| *name == keyword).map(|&(_, term)| term)
    }

    /// The keys that the schemas name, in their order. One may come several times.
    pub fn keys(&self) -> impl Iterator<Item = &'a str> {
        let listed = self.objects.iter().filter_map(|schema| schema["properties"].as_object());
        listed
            .flat_map(|properties| properties.keys().map(String::as_str))
            .chain(self.required.iter().copied())
    }

    /// How many of an array's first items have schemas of their own.
    pub fn tuple_length(&self) -> usize {
        self.arrays.iter().map(|schema| tuple_and_rest(schema).0.len()).max().unwrap_or(0)
    }

    /// The terms for an array's item at this index.
    pub fn item_terms(&self, index: usize) -> Vec<Term<'a>> {
        let term = |schema| {
            let (tuple, rest) = tuple_and_rest(schema);
            let item = tuple.get(index).unwrap_or(rest);
            (!item.is_null()).then_some(Term::new(item))
        };
        let mut terms = Vec::from_iter(self.arrays.iter().copied().filter_map(term));
        if terms.is_empty() {
            terms.extend(
                self.with("unevaluatedItems").map(|term| Term::new(&term.schema["unevaluatedItems"])),
            );
        }
        terms
    }

    /// The terms for the member with this key, but for those that depend on a pattern.
    pub fn own_terms(&self, key: &str) -> Vec<Term<'a>> {
        let listed = self.objects.iter().filter_map(|schema| {
            let other =
                schema.get("additionalProperties").filter(|_| schema.get("patternProperties").is_none());
            schema["properties"].get(key).or(other).map(Term::new)
        });
        listed.chain(self.members.iter().filter(|(name, _)| *name == key).map(|&(_, term)| term)).collect()
    }
}

/// The schemas of an array's first items, and that of the others. Older drafts have other keywords for them.
fn tuple_and_rest(schema: &Value) -> (&[Value], &Value) {
    match (&schema["prefixItems"], &schema["items"]) {
        (_, Value::Array(tuple)) => (tuple, &schema["additionalItems"]),
        (Value::Array(tuple), rest) => (tuple, rest),
        (_, rest) => (&[], rest),
    }
}

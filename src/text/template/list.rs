//! A list that a template may change. Kimi's templates queue the ids of calls in one.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use minijinja::value::{Enumerator, Object, ObjectRepr, Value, ValueKind, from_args};
use minijinja::{Error, ErrorKind, State};

use super::dialect::invalid;

/// Holds no containers, so it cannot come to hold itself.
#[derive(Debug, Default)]
pub struct List(Mutex<VecDeque<Value>>);

impl List {
    fn items(&self) -> MutexGuard<'_, VecDeque<Value>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Object for List {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Seq
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.items().get(key.as_usize()?).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Seq(self.items().len())
    }

    fn call_method(
        self: &Arc<Self>,
        _: &mut State<'_, '_>,
        method: &str,
        arguments: &[Value],
    ) -> Result<Value, Error> {
        match method {
            "append" => {
                let (item,): (Value,) = from_args(arguments)?;
                if !matches!(item.kind(), ValueKind::String | ValueKind::Number | ValueKind::Bool) {
                    return Err(invalid("append takes only text, numbers and booleans"));
                }
                self.items().push_back(item);
                Ok(Value::from(()))
            }
            "pop" => {
                let (index,): (Option<isize>,) = from_args(arguments)?;
                let (index, mut items) = (index.unwrap_or(-1), self.items());
                let start = if index < 0 { items.len() } else { 0 };
                let item = start.checked_add_signed(index).and_then(|index| items.remove(index));
                item.ok_or_else(|| invalid("pop found no such item"))
            }
            _ => Err(ErrorKind::UnknownMethod.into()),
        }
    }
}

//! A list with Python's `append` and `pop`, which MiniJinja's immutable lists lack. Kimi's templates keep the ids
//! of tool calls in one.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use minijinja::value::{Enumerator, Object, ObjectRepr, Value, ValueKind, from_args};
use minijinja::{Error, ErrorKind, State};

use super::dialect::invalid;

/// It takes only strings, numbers and booleans, so that a template cannot make a list that contains itself.
#[derive(Debug, Default)]
pub struct MutableList(Mutex<VecDeque<Value>>);

impl MutableList {
    fn items(&self) -> MutexGuard<'_, VecDeque<Value>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Object for MutableList {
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
                let index = index.unwrap_or(-1);
                let mut items = self.items();
                // As in Python, a negative index counts from the end.
                let start = if index < 0 { items.len() } else { 0 };
                let item = start.checked_add_signed(index).and_then(|index| items.remove(index));
                item.ok_or_else(|| invalid("pop found no such item"))
            }
            _ => Err(ErrorKind::UnknownMethod.into()),
        }
    }
}

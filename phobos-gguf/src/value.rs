//! Metadata values, and their conversion to Rust types.

use std::fmt;

macro_rules! value_types {
    ($($variant:ident($type:ty)),*) => {
        /// One metadata value, in the type that the file gives it.
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub enum Value {
            $(#[doc = concat!("One `", stringify!($type), "`.")] $variant($type),)*
            /// A list.
            Array(Array),
        }

        /// A list of metadata values of one type.
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub enum Array {
            $(#[doc = concat!("A list of `", stringify!($type), "`.")] $variant(Vec<$type>),)*
        }

        impl Array {
            /// The number of values.
            pub fn len(&self) -> usize {
                match self { $(Self::$variant(items) => items.len(),)* }
            }

            /// Whether there are none.
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }

            /// A copy of one value, or `None` past the end.
            pub fn get(&self, index: usize) -> Option<Value> {
                match self { $(Self::$variant(items) => items.get(index).cloned().map(Value::$variant),)* }
            }
        }

        impl Value {
            fn write_in_full(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    $(Self::$variant(value) => write!(f, "{value:?}"),)*
                    Self::Array(array) => write!(f, "{array:?}"),
                }
            }
        }

        $(
            impl From<$type> for Value {
                fn from(value: $type) -> Self {
                    Self::$variant(value)
                }
            }

            impl From<Vec<$type>> for Value {
                fn from(items: Vec<$type>) -> Self {
                    Self::Array(Array::$variant(items))
                }
            }
        )*
    };
}

value_types! {
    U8(u8), I8(i8), U16(u16), I16(i16), U32(u32), I32(i32), U64(u64), I64(i64),
    F32(f32), F64(f64), Bool(bool), String(String)
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::String(text.into())
    }
}

impl Value {
    fn integer(&self) -> Option<i128> {
        Some(match *self {
            Self::U8(n) => n.into(),
            Self::I8(n) => n.into(),
            Self::U16(n) => n.into(),
            Self::I16(n) => n.into(),
            Self::U32(n) => n.into(),
            Self::I32(n) => n.into(),
            Self::U64(n) => n.into(),
            Self::I64(n) => n.into(),
            _ => return None,
        })
    }

    fn number(&self) -> Option<f64> {
        match *self {
            Self::F32(x) => Some(x.into()),
            Self::F64(x) => Some(x),
            _ => self.integer().map(|n| n as f64),
        }
    }
}

/// One short line: strings are escaped, and long strings and arrays are cut.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN_CHARS: usize = 60;
        const SHOWN_ITEMS: usize = 4;
        match self {
            Self::String(text) if let Some((cut, _)) = text.char_indices().nth(SHOWN_CHARS) => {
                write!(f, "{:?}... ({} bytes)", &text[..cut], text.len())
            }
            Self::Array(array) => {
                let shown: Vec<_> =
                    (0..SHOWN_ITEMS).filter_map(|i| array.get(i)).map(|v| v.to_string()).collect();
                match array.len() {
                    ..=SHOWN_ITEMS => write!(f, "[{}]", shown.join(", ")),
                    len => write!(f, "[{}, ...] ({len} items)", shown.join(", ")),
                }
            }
            _ => self.write_in_full(f),
        }
    }
}

/// A type that [`ModelFile::get`](crate::ModelFile::get) can return.
///
/// Writers disagree on integer widths, so any integer converts to any type that holds its value.
pub trait FromValue<'a>: Sized {
    /// What the value had to be, for error messages.
    const EXPECTED: &'static str;

    /// `None` if the value is of another kind, or does not fit.
    fn from_value(value: &'a Value) -> Option<Self>;
}

macro_rules! from_value {
    ($($type:ty, $expected:literal, |$value:ident| $convert:expr;)*) => {$(
        impl<'a> FromValue<'a> for $type {
            const EXPECTED: &'static str = $expected;

            fn from_value($value: &'a Value) -> Option<Self> {
                $convert
            }
        }
    )*};
}

from_value! {
    u32, "an unsigned 32-bit integer", |value| value.integer()?.try_into().ok();
    u64, "an unsigned integer", |value| value.integer()?.try_into().ok();
    usize, "an unsigned integer", |value| value.integer()?.try_into().ok();
    i32, "a 32-bit integer", |value| value.integer()?.try_into().ok();
    i64, "an integer", |value| value.integer()?.try_into().ok();
    f32, "a number", |value| value.number().map(|x| x as f32);
    f64, "a number", |value| value.number();
    bool, "a boolean", |value| if let Value::Bool(flag) = value { Some(*flag) } else { None };
    &'a str, "a string", |value| if let Value::String(text) = value { Some(text) } else { None };
    &'a Value, "a value", |value| Some(value);
    &'a [String], "an array of strings",
        |value| if let Value::Array(Array::String(items)) = value { Some(items) } else { None };
    Vec<u32>, "an array of unsigned 32-bit integers", |value| items(value);
    Vec<usize>, "an array of unsigned integers", |value| items(value);
    Vec<i32>, "an array of 32-bit integers", |value| items(value);
    Vec<f32>, "an array of numbers", |value| items(value);
    Vec<bool>, "an array of booleans", |value| items(value);
}

fn items<T: for<'a> FromValue<'a>>(value: &Value) -> Option<Vec<T>> {
    let Value::Array(array) = value else { return None };
    (0..array.len()).map(|index| T::from_value(&array.get(index)?)).collect()
}

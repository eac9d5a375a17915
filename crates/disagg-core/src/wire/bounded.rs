//! Limits that hold while a value is being decoded, whatever its type.
//!
//! An empty list takes one byte on the wire and 24 in memory, so a check after decoding comes too late.
//! [`Bounded`] wraps each of serde's traits in turn, and counts what passes through.

use std::cell::Cell;
use std::fmt;

use serde::de::{
    Deserialize, DeserializeSeed, Deserializer, EnumAccess, Error, MapAccess, SeqAccess, VariantAccess,
    Visitor,
};

/// The most entries in one list or map, and bytes in one text. A model has up to 32,768 buffers, and a ballot
/// a vote for each open request.
pub(super) const MAX_LEN: usize = 1 << 18;

/// Decodes a value whose lists, maps and structs have at most `entries` entries together. Fields that are
/// skipped take no memory, so what they contain is not counted.
pub fn deserialize<'de, T: Deserialize<'de>, D: Deserializer<'de>>(
    deserializer: D,
    entries: usize,
) -> Result<T, D::Error> {
    let budget = Budget { most: entries, spent: Cell::new(0) };
    T::deserialize(budget.wrap(deserializer))
}

struct Budget {
    most: usize,
    spent: Cell<usize>,
}

impl Budget {
    fn wrap<T>(&self, inner: T) -> Bounded<'_, T> {
        Bounded { inner, budget: self, len: 0, wants_bytes: false }
    }
}

struct Bounded<'a, T> {
    inner: T,
    budget: &'a Budget,
    /// The entries so far, if this is a list or a map.
    len: usize,
    /// Whether this is a byte string, which may fill a frame. Text may not, since it grows when an error quotes it.
    wants_bytes: bool,
}

impl<T> Bounded<'_, T> {
    fn count<Entry, E: Error>(&mut self, entry: Option<Entry>) -> Result<Option<Entry>, E> {
        let Budget { most, spent } = self.budget;
        let more = usize::from(entry.is_some());
        self.len += more;
        spent.set(spent.get() + more);
        if spent.get() > *most {
            return Err(E::custom(format_args!("a value has more than {most} entries in all")));
        }
        self.check_len(self.len)?;
        Ok(entry)
    }

    fn check_len<E: Error>(&self, len: usize) -> Result<(), E> {
        if len > MAX_LEN && !self.wants_bytes {
            return Err(E::custom(format_args!("a list, map or text is longer than {MAX_LEN}")));
        }
        Ok(())
    }
}

macro_rules! wrap_visitor {
    ($($method:ident($($argument:ident: $type:ty),*))*) => {$(
        fn $method<V: Visitor<'de>>(self, $($argument: $type,)* visitor: V) -> Result<V::Value, Self::Error> {
            self.inner.$method($($argument,)* self.budget.wrap(visitor))
        }
    )*};
}

type Names = &'static [&'static str];

impl<'de, D: Deserializer<'de>> Deserializer<'de> for Bounded<'_, D> {
    type Error = D::Error;

    wrap_visitor! {
        deserialize_any() deserialize_bool() deserialize_char() deserialize_f32() deserialize_f64()
        deserialize_i8() deserialize_i16() deserialize_i32() deserialize_i64() deserialize_i128()
        deserialize_u8() deserialize_u16() deserialize_u32() deserialize_u64() deserialize_u128()
        deserialize_str() deserialize_string() deserialize_identifier() deserialize_option() deserialize_unit()
        deserialize_seq() deserialize_map() deserialize_tuple(len: usize)
        deserialize_unit_struct(name: &'static str) deserialize_newtype_struct(name: &'static str)
        deserialize_tuple_struct(name: &'static str, len: usize)
        deserialize_struct(name: &'static str, fields: Names) deserialize_enum(name: &'static str, variants: Names)
    }

    fn deserialize_bytes<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        self.inner.deserialize_bytes(Bounded { wants_bytes: true, ..self.budget.wrap(visitor) })
    }

    fn deserialize_byte_buf<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        self.inner.deserialize_byte_buf(Bounded { wants_bytes: true, ..self.budget.wrap(visitor) })
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        self.inner.deserialize_ignored_any(visitor)
    }

    fn is_human_readable(&self) -> bool {
        self.inner.is_human_readable()
    }
}

macro_rules! visit_scalars {
    ($($method:ident($($value:ident: $type:ty)?))*) => {$(
        fn $method<E: Error>(self, $($value: $type)?) -> Result<V::Value, E> {
            self.inner.$method($($value)?)
        }
    )*};
}

macro_rules! visit_strings {
    ($($method:ident($type:ty))*) => {$(
        fn $method<E: Error>(self, value: $type) -> Result<V::Value, E> {
            self.check_len(value.len())?;
            self.inner.$method(value)
        }
    )*};
}

macro_rules! visit_nested {
    ($($method:ident($access:ident))*) => {$(
        fn $method<A: $access<'de>>(self, access: A) -> Result<V::Value, A::Error> {
            self.inner.$method(self.budget.wrap(access))
        }
    )*};
}

/// Serde's defaults pass narrower numbers and owned strings to these.
impl<'de, V: Visitor<'de>> Visitor<'de> for Bounded<'_, V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.inner.expecting(f)
    }

    visit_scalars! {
        visit_none() visit_unit() visit_bool(value: bool) visit_f32(value: f32) visit_f64(value: f64)
        visit_i64(value: i64) visit_u64(value: u64) visit_i128(value: i128) visit_u128(value: u128)
    }
    visit_strings! {
        visit_str(&str) visit_borrowed_str(&'de str) visit_bytes(&[u8]) visit_borrowed_bytes(&'de [u8])
    }
    visit_nested! {
        visit_some(Deserializer) visit_newtype_struct(Deserializer)
        visit_seq(SeqAccess) visit_map(MapAccess) visit_enum(EnumAccess)
    }
}

impl<'de, S: DeserializeSeed<'de>> DeserializeSeed<'de> for Bounded<'_, S> {
    type Value = S::Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<S::Value, D::Error> {
        self.inner.deserialize(self.budget.wrap(deserializer))
    }
}

impl<'de, A: SeqAccess<'de>> SeqAccess<'de> for Bounded<'_, A> {
    type Error = A::Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, A::Error> {
        self.inner.next_element_seed(self.budget.wrap(seed)).and_then(|element| self.count(element))
    }
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Bounded<'_, A> {
    type Error = A::Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, A::Error> {
        self.inner.next_key_seed(self.budget.wrap(seed)).and_then(|key| self.count(key))
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        self.inner.next_value_seed(self.budget.wrap(seed))
    }
}

impl<'a, 'de, A: EnumAccess<'de>> EnumAccess<'de> for Bounded<'a, A> {
    type Error = A::Error;
    type Variant = Bounded<'a, A::Variant>;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self::Variant), A::Error> {
        let (name, variant) = self.inner.variant_seed(self.budget.wrap(seed))?;
        Ok((name, self.budget.wrap(variant)))
    }
}

impl<'de, A: VariantAccess<'de>> VariantAccess<'de> for Bounded<'_, A> {
    type Error = A::Error;

    wrap_visitor! { tuple_variant(len: usize) struct_variant(fields: Names) }

    fn unit_variant(self) -> Result<(), A::Error> {
        self.inner.unit_variant()
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, A::Error> {
        self.inner.newtype_variant_seed(self.budget.wrap(seed))
    }
}

//! Checks hand-written bindings against the real headers, by a C program that must compile.
//!
//! ```
//! use disagg_testkit::{abi, layout};
//!
//! #[repr(C)]
//! struct Vector {
//!     iov_base: *mut u8,
//!     iov_len: usize,
//! }
//! let facts = [layout!("struct iovec" = Vector { iov_base, iov_len }), vec![abi::fact("UIO_MAXIOV", 1024)]];
//! abi::check("libc", &["sys/uio.h"], &facts.concat());
//! ```

use std::io::Write;
use std::process::{Command, Stdio};

use crate::present;

/// A constant expression in C, and the value that our bindings assume.
#[derive(Clone, Debug)]
pub struct Fact {
    expression: String,
    value: i128,
}

/// States that `expression` has `value`.
///
/// # Panics
/// If the value is no integer of at most 127 bits.
pub fn fact(expression: impl Into<String>, value: impl TryInto<i128>) -> Fact {
    Fact { expression: expression.into(), value: value.try_into().ok().expect("an integer") }
}

/// The size of the field that `_field` picks.
pub fn size_of_field<T, F>(_field: fn(&T) -> &F) -> usize {
    size_of::<F>()
}

/// The [`Fact`]s of a struct: its size, and each field's offset and size. A field is `ours`, or
/// `ours = "theirs"`. With `prefix`, the C struct may be longer than ours.
#[doc(hidden)]
#[macro_export]
macro_rules! layout {
    (prefix $c:literal = $rust:ty { $($field:ident $(= $theirs:literal)?),* $(,)? }) => {
        vec![$(
            $crate::abi::fact(
                format!("offsetof({}, {})", $c, [$($theirs,)? stringify!($field)][0]),
                std::mem::offset_of!($rust, $field),
            ),
            $crate::abi::fact(
                format!("sizeof((({} *)0)->{})", $c, [$($theirs,)? stringify!($field)][0]),
                $crate::abi::size_of_field(|value: &$rust| &value.$field),
            ),
        )*]
    };
    ($c:literal = $rust:ty { $($fields:tt)* }) => {
        [vec![$crate::abi::fact(format!("sizeof({})", $c), size_of::<$rust>())], $crate::layout!(prefix $c = $rust { $($fields)* })].concat()
    };
}

/// Compiles `facts` against `headers`, if the library called `name` has them [`present`]. `CPATH` adds folders.
///
/// # Panics
/// Lists the facts that do not hold.
pub fn check(name: &str, headers: &[&str], facts: &[Fact]) {
    let includes: String =
        ["stddef.h"].iter().chain(headers).map(|file| format!("#include <{file}>\n")).collect();
    if present(name, compile(&includes).map_err(|_| format!("cc cannot compile {headers:?}"))).is_none() {
        return;
    }
    let assertion = |Fact { expression, value }: &Fact| {
        format!(
            "_Static_assert((unsigned long long)({expression}) == {}ULL, {expression:?} \" is not {value}\");\n",
            *value as u64
        )
    };
    let program = includes + &facts.iter().map(assertion).collect::<String>();
    if let Err(complaints) = compile(&program) {
        panic!("the bindings differ from the headers:\n{complaints}");
    }
}

fn compile(program: &str) -> Result<(), String> {
    let mut cc = Command::new("cc");
    cc.args(["-fsyntax-only", "-fmax-errors=20", "-x", "c", "-"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped());
    let output = cc.spawn().and_then(|mut cc| {
        cc.stdin.take().expect("a pipe").write_all(program.as_bytes())?;
        cc.wait_with_output()
    });
    let output = output.map_err(|cause| cause.to_string())?;
    if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).into()) }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_field_in_the_wrong_place_is_named() {
        #[repr(C)]
        struct Swapped {
            iov_len: usize,
            iov_base: *mut u8,
        }
        if crate::present("cc", super::compile("")).is_some() {
            let facts = layout!("struct iovec" = Swapped { iov_len });
            let panic = std::panic::catch_unwind(|| super::check("cc", &["sys/uio.h"], &facts)).unwrap_err();
            assert!(
                panic.downcast_ref::<String>().unwrap().contains("offsetof(struct iovec, iov_len) is not 0")
            );
        }
    }
}

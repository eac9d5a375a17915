//! The calls of `libucp` that we make. UCX reads only the fields that a struct's mask names, so each struct here
//! ends with the last that we set.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::path::Path;

use disagg_core::{Error, ErrorKind, Result};
use disagg_transport::native::{Library, LibraryName};

const NAME: LibraryName = LibraryName {
    file: "libucp.so.0",
    remedy: "install UCX 1.14 or later (conda-forge: ucx; for GPU memory, 1.16 or later built with CUDA), and name it \
             in ucx_library if the loader finds another",
};

/// The major and minor version of the oldest library that we use.
///
/// On any lane, 1.13 asserts in `ucp_request_send_state_ff` when an endpoint fails with an answer to its wire-up
/// still queued. UCX's commit 9ccaf31bb6 removed that assertion.
pub const API_VERSION: (c_uint, c_uint) = (1, 14);

/// Any of UCX's opaque pointers.
pub type Handle = *mut c_void;
pub type Status = i8;

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*
        #[cfg(test)]
        fn constants() -> Vec<disagg_testkit::abi::Fact> {
            vec![$(disagg_testkit::abi::fact(stringify!($name), $name)),*]
        }
    };
}

constants! {
    UCS_OK: Status = 0;
    UCS_INPROGRESS: Status = 1;
    UCS_ERR_INVALID_PARAM: Status = -5;
    UCS_ERR_UNREACHABLE: Status = -6;
    UCS_ERR_LAST: Status = -100;
    UCS_THREAD_MODE_SERIALIZED: c_uint = 1;
    UCS_THREAD_MODE_MULTI: c_uint = 2;
    UCS_MEMORY_TYPE_HOST: c_uint = 0;
    UCS_MEMORY_TYPE_CUDA: c_uint = 1;
    UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL: u64 = 1;
    UCP_PARAM_FIELD_FEATURES: u64 = 1;
    UCP_PARAM_FIELD_MT_WORKERS_SHARED: u64 = 1 << 5;
    UCP_FEATURE_RMA: u64 = 1 << 1;
    UCP_FEATURE_WAKEUP: u64 = 1 << 4;
    UCP_FEATURE_AM: u64 = 1 << 6;
    UCP_AM_HANDLER_PARAM_FIELD_ID: u64 = 1;
    UCP_AM_HANDLER_PARAM_FIELD_CB: u64 = 1 << 2;
    UCP_AM_HANDLER_PARAM_FIELD_ARG: u64 = 1 << 3;
    UCP_AM_SEND_FLAG_EAGER: u32 = 1 << 1;
    UCP_AM_RECV_ATTR_FLAG_RNDV: u64 = 1 << 17;
    UCP_WORKER_PARAM_FIELD_THREAD_MODE: u64 = 1;
    UCP_EP_PARAM_FIELD_REMOTE_ADDRESS: u64 = 1;
    UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE: u64 = 1 << 1;
    UCP_EP_PARAM_FIELD_ERR_HANDLER: u64 = 1 << 2;
    UCP_ERR_HANDLING_MODE_PEER: c_uint = 1;
    UCP_EP_CLOSE_FLAG_FORCE: u32 = 1;
    UCP_MEM_MAP_PARAM_FIELD_ADDRESS: u64 = 1;
    UCP_MEM_MAP_PARAM_FIELD_LENGTH: u64 = 1 << 1;
    UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE: u64 = 1 << 4;
    UCP_OP_ATTR_FIELD_FLAGS: u32 = 1 << 4;
    UCP_OP_ATTR_FIELD_MEMORY_TYPE: u32 = 1 << 6;
    UCP_OP_ATTR_FIELD_MEMH: u32 = 1 << 8;
    UCP_OP_ATTR_FLAG_NO_IMM_CMPL: u32 = 1 << 16;
    UCP_REQUEST_ATTR_FIELD_INFO_STRING: u64 = 1;
    UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE: u64 = 1 << 1;
}

#[repr(C)]
pub struct LibAttr {
    pub field_mask: u64,
    pub max_thread_level: c_uint,
}

#[derive(Default)]
#[repr(C)]
pub struct Params {
    pub field_mask: u64,
    pub features: u64,
    pub unused: [u64; 4],
    pub mt_workers_shared: c_int,
}

#[repr(C)]
pub struct WorkerParams {
    pub field_mask: u64,
    pub thread_mode: c_uint,
}

#[repr(C)]
pub struct EpParams {
    pub field_mask: u64,
    pub address: *const u8,
    pub err_mode: c_uint,
    pub err_handler: unsafe extern "C" fn(*mut c_void, Handle, Status),
    pub err_argument: *mut c_void,
}

#[derive(Default)]
#[repr(C)]
pub struct MemMapParams {
    pub field_mask: u64,
    pub address: *mut u8,
    pub length: usize,
    pub unused: [c_uint; 2],
    pub memory_type: c_uint,
}

#[derive(Default)]
#[repr(C)]
pub struct RequestParam {
    pub op_attr_mask: u32,
    pub flags: u32,
    pub unused: [u64; 5],
    pub memory_type: c_uint,
    pub recv_info: usize,
    pub memh: Handle,
}

#[repr(C)]
pub struct RequestAttr {
    pub field_mask: u64,
    pub debug_string: *mut u8,
    pub debug_string_size: usize,
}

#[repr(C)]
pub struct AmHandlerParam {
    pub field_mask: u64,
    pub id: c_uint,
    pub flags: u32,
    pub cb:
        unsafe extern "C" fn(*mut c_void, *const u8, usize, *const u8, usize, *const AmRecvParam) -> Status,
    pub arg: *mut c_void,
}

#[repr(C)]
pub struct AmRecvParam {
    pub recv_attr: u64,
}

macro_rules! api {
    ($($name:ident($($argument:ty),*) $(-> $output:ty)?;)*) => {
        /// The loaded library. Calls that return a [`Handle`] return a request, null for success, or a status.
        #[derive(Clone, Copy)]
        pub struct Api {
            /// Major, minor and release.
            pub version: [c_uint; 3],
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $output)?,)*
        }

        impl Api {
            fn bind(library: &Library, version: [c_uint; 3]) -> Result<Self> {
                Ok(Self {
                    version,
                    $($name: {
                        let name = CStr::from_bytes_until_nul(concat!(stringify!($name), "\0").as_bytes());
                        // SAFETY: the signatures are those of the headers.
                        unsafe { library.function(name.unwrap_or_default())? }
                    },)*
                })
            }
        }
    };
}

api! {
    ucs_status_string(Status) -> *const c_char;
    ucp_lib_query(*mut LibAttr) -> Status;
    ucp_config_read(*const c_char, *const c_char, *mut Handle) -> Status;
    ucp_config_modify(Handle, *const c_char, *const c_char) -> Status;
    ucp_config_release(Handle);
    ucp_init_version(c_uint, c_uint, *const Params, Handle, *mut Handle) -> Status;
    ucp_context_print_info(Handle, *mut libc::FILE);
    ucp_cleanup(Handle);
    ucp_mem_map(Handle, *const MemMapParams, *mut Handle) -> Status;
    ucp_mem_unmap(Handle, Handle) -> Status;
    ucp_rkey_pack(Handle, Handle, *mut *mut u8, *mut usize) -> Status;
    ucp_rkey_buffer_release(*mut u8);
    ucp_worker_create(Handle, *const WorkerParams, *mut Handle) -> Status;
    ucp_worker_get_address(Handle, *mut *mut u8, *mut usize) -> Status;
    ucp_worker_release_address(Handle, *mut u8);
    ucp_worker_get_efd(Handle, *mut c_int) -> Status;
    ucp_worker_progress(Handle) -> c_uint;
    ucp_worker_arm(Handle) -> Status;
    ucp_worker_destroy(Handle);
    ucp_worker_set_am_recv_handler(Handle, *const AmHandlerParam) -> Status;
    ucp_ep_create(Handle, *const EpParams, *mut Handle) -> Status;
    ucp_ep_print_info(Handle, *mut libc::FILE);
    ucp_ep_rkey_unpack(Handle, *const u8, *mut Handle) -> Status;
    ucp_rkey_destroy(Handle);
    ucp_put_nbx(Handle, *mut u8, usize, u64, Handle, *const RequestParam) -> Handle;
    ucp_get_nbx(Handle, *mut u8, usize, u64, Handle, *const RequestParam) -> Handle;
    ucp_am_send_nbx(Handle, c_uint, *const u8, usize, *const u8, usize, *const RequestParam) -> Handle;
    ucp_ep_flush_nbx(Handle, *const RequestParam) -> Handle;
    ucp_ep_close_nbx(Handle, *const RequestParam) -> Handle;
    ucp_request_check_status(Handle) -> Status;
    ucp_request_query(Handle, *mut RequestAttr) -> Status;
    ucp_request_free(Handle);
}

impl Api {
    pub fn load(path: Option<&Path>) -> Result<Self> {
        // SAFETY: the name is UCX's, or the user vouches for the path.
        let library = unsafe { Library::load(NAME, path)? };
        let [mut major, mut minor, mut release] = [0; 3];
        // SAFETY: every version has this function, which writes three numbers.
        unsafe {
            let get: unsafe extern "C" fn(*mut c_uint, *mut c_uint, *mut c_uint) =
                library.function(c"ucp_get_version")?;
            get(&mut major, &mut minor, &mut release);
        }
        if (major, minor) < API_VERSION {
            let finding =
                format!("is version {major}.{minor}.{release}, which can abort the process when a peer dies");
            return Err(library.too_old(finding));
        }
        let api = Self::bind(&library, [major, minor, release])?;
        let mut built = LibAttr { field_mask: UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL, max_thread_level: 0 };
        // SAFETY: it fills the one field that the mask names.
        unsafe { (api.ucp_lib_query)(&mut built) };
        if built.max_thread_level < UCS_THREAD_MODE_MULTI {
            return Err(library.too_old("was built without --enable-mt"));
        }
        Ok(api)
    }

    pub fn is_at_least(&self, minor: c_uint) -> bool {
        self.version >= [1, minor, 0]
    }

    pub fn check(&self, status: Status, kind: ErrorKind, doing: &str) -> Result<()> {
        if status == UCS_OK {
            return Ok(());
        }
        // SAFETY: it returns a static string for any value.
        let cause = unsafe { CStr::from_ptr((self.ucs_status_string)(status)) };
        Err(Error::new(kind, format_args!("UCX cannot {doing}: {}", cause.to_string_lossy())))
    }
}

/// What `print` writes to the stream that it is given.
pub fn printed(print: impl FnOnce(*mut libc::FILE)) -> String {
    let mut text = std::ptr::null_mut();
    let mut len = 0;
    // SAFETY: both variables outlive the stream, whose closing leaves a buffer of `len` bytes for us to free.
    unsafe {
        let stream = libc::open_memstream(&raw mut text, &raw mut len);
        if stream.is_null() {
            return String::new();
        }
        print(stream);
        libc::fclose(stream);
        if text.is_null() {
            return String::new();
        }
        let copy = String::from_utf8_lossy(std::slice::from_raw_parts(text.cast(), len)).into_owned();
        libc::free(text.cast());
        copy
    }
}

#[cfg(test)]
mod tests {
    use disagg_testkit::{abi, layout};

    use super::*;

    #[test]
    fn the_bindings_match_the_headers() {
        let facts = [
            constants(),
            vec![abi::fact("sizeof(ucs_status_t)", size_of::<Status>())],
            layout!(prefix "ucp_lib_attr_t" = LibAttr { field_mask, max_thread_level }),
            layout!(prefix "ucp_params_t" = Params { field_mask, features, mt_workers_shared }),
            layout!(prefix "ucp_worker_params_t" = WorkerParams { field_mask, thread_mode }),
            layout!(prefix "ucp_ep_params_t" = EpParams {
                field_mask, address, err_mode, err_handler = "err_handler.cb", err_argument = "err_handler.arg"
            }),
            layout!(prefix "ucp_mem_map_params_t" = MemMapParams { field_mask, address, length, memory_type }),
            layout!(prefix "ucp_request_param_t" = RequestParam { op_attr_mask, flags, memory_type, memh }),
            layout!(prefix "ucp_request_attr_t" = RequestAttr { field_mask, debug_string, debug_string_size }),
            layout!(prefix "ucp_am_handler_param_t" = AmHandlerParam { field_mask, id, flags, cb, arg }),
            layout!(prefix "ucp_am_recv_param_t" = AmRecvParam { recv_attr }),
        ];
        abi::check("ucx", &["ucp/api/ucp.h"], &facts.concat());
    }
}

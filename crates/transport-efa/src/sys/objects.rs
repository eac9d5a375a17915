//! The objects, their tables of operations, and what those take. A provider fills every entry of a table, with a
//! stub that answers `FI_ENOSYS` where it has nothing.

use std::ffi::{c_char, c_int, c_void};

use super::fi_info;

type Context = *mut c_void;

#[repr(C)]
pub struct fid {
    _class_and_context: [usize; 2],
    pub ops: *const fi_ops,
}

#[repr(C)]
pub struct fi_ops {
    _size: usize,
    pub close: unsafe extern "C" fn(*mut fid) -> c_int,
    pub bind: unsafe extern "C" fn(*mut fid, *mut fid, u64) -> c_int,
    pub control: unsafe extern "C" fn(*mut fid, c_int, *mut c_void) -> c_int,
}

#[repr(C)]
pub struct fid_fabric {
    _fid: fid,
    pub ops: *const fi_ops_fabric,
}

#[repr(C)]
pub struct fi_ops_fabric {
    _size: usize,
    pub domain: unsafe extern "C" fn(*mut fid_fabric, *mut fi_info, *mut *mut fid_domain, Context) -> c_int,
    _passive_ep: usize,
    pub eq_open: unsafe extern "C" fn(*mut fid_fabric, *mut fi_eq_attr, *mut *mut fid_eq, Context) -> c_int,
    _wait_open: usize,
    pub trywait: unsafe extern "C" fn(*mut fid_fabric, *mut *mut fid, c_int) -> c_int,
}

#[repr(C)]
pub struct fid_domain {
    _fid: fid,
    pub ops: *const fi_ops_domain,
    pub mr: *const fi_ops_mr,
}

#[repr(C)]
pub struct fi_ops_domain {
    _size: usize,
    pub av_open: unsafe extern "C" fn(*mut fid_domain, *mut fi_av_attr, *mut *mut fid_av, Context) -> c_int,
    pub cq_open: unsafe extern "C" fn(*mut fid_domain, *mut fi_cq_attr, *mut *mut fid_cq, Context) -> c_int,
    pub endpoint: unsafe extern "C" fn(*mut fid_domain, *mut fi_info, *mut *mut fid_ep, Context) -> c_int,
}

#[repr(C)]
pub struct fi_ops_mr {
    _before: [usize; 3],
    pub regattr: unsafe extern "C" fn(*mut fid, *const fi_mr_attr, u64, *mut *mut fid_mr) -> c_int,
}

#[repr(C)]
#[derive(Default)]
pub struct fi_mr_attr {
    /// An [`iovec`] or, with `FI_MR_DMABUF`, a [`fi_mr_dmabuf`].
    pub mr_iov: *const c_void,
    pub iov_count: usize,
    pub access: u64,
    pub offset: u64,
    pub requested_key: u64,
    pub _context_and_auth_key: [usize; 3],
    pub iface: c_int,
    /// A union, of which CUDA uses the first.
    pub device: fi_mr_device,
    pub hmem_data: *mut c_void,
}

#[repr(C, align(8))]
#[derive(Default)]
pub struct fi_mr_device(pub [c_int; 2]);

#[repr(C)]
pub struct fi_mr_dmabuf {
    pub fd: c_int,
    pub offset: u64,
    pub len: usize,
    pub base_addr: *mut c_void,
}

#[repr(C)]
pub struct fid_mr {
    _fid: fid,
    pub mem_desc: *mut c_void,
    pub key: u64,
}

#[repr(C)]
#[derive(Default)]
pub struct fi_av_attr {
    pub kind: c_int,
    pub rx_ctx_bits: c_int,
    pub count: usize,
    pub _after: [usize; 4],
}

#[repr(C)]
pub struct fid_av {
    _fid: fid,
    pub ops: *const fi_ops_av,
}

#[repr(C)]
pub struct fi_ops_av {
    _size: usize,
    pub insert: unsafe extern "C" fn(*mut fid_av, *const c_void, usize, *mut u64, u64, Context) -> c_int,
}

#[repr(C)]
#[derive(Default)]
pub struct fi_cq_attr {
    pub size: usize,
    pub flags: u64,
    pub format: c_int,
    pub wait_obj: c_int,
    pub _after: [usize; 2],
}

#[repr(C)]
pub struct fid_cq {
    _fid: fid,
    pub ops: *const fi_ops_cq,
}

#[repr(C)]
pub struct fi_ops_cq {
    _size: usize,
    pub read: unsafe extern "C" fn(*mut fid_cq, *mut fi_cq_data_entry, usize) -> isize,
    _readfrom: usize,
    pub readerr: unsafe extern "C" fn(*mut fid_cq, *mut fi_cq_err_entry, u64) -> isize,
    _others: [usize; 3],
    pub strerror:
        unsafe extern "C" fn(*mut fid_cq, c_int, *const c_void, *mut c_char, usize) -> *const c_char,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct fi_cq_data_entry {
    pub op_context: Context,
    pub flags: u64,
    _len_and_buf: [usize; 2],
    pub data: u64,
}

#[repr(C)]
#[derive(Default)]
pub struct fi_cq_err_entry {
    _before: [u64; 7],
    pub err: c_int,
    pub prov_errno: c_int,
    pub err_data: *mut c_void,
    pub err_data_size: usize,
    pub src_addr: u64,
}

#[repr(C)]
#[derive(Default)]
pub struct fi_eq_attr {
    pub _size_and_flags: [u64; 2],
    pub wait_obj: c_int,
    pub _signaling_vector: c_int,
    pub _wait_set: usize,
}

#[repr(C)]
pub struct fid_eq {
    _fid: fid,
    pub ops: *const fi_ops_eq,
}

#[repr(C)]
pub struct fi_ops_eq {
    _size: usize,
    pub read: unsafe extern "C" fn(*mut fid_eq, *mut u32, *mut c_void, usize, u64) -> isize,
    pub readerr: unsafe extern "C" fn(*mut fid_eq, *mut fi_eq_err_entry, u64) -> isize,
}

#[repr(C)]
#[derive(Default)]
pub struct fi_eq_err_entry {
    _before: [u64; 3],
    pub err: c_int,
    pub prov_errno: c_int,
    _err_data_and_size: [usize; 2],
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct fi_context {
    _internal: [usize; 4],
}

#[repr(C)]
pub struct fid_ep {
    _fid: fid,
    pub ops: *const fi_ops_ep,
    pub cm: *const fi_ops_cm,
    _msg: usize,
    pub rma: *const fi_ops_rma,
}

#[repr(C)]
pub struct fi_ops_ep {
    _before: [usize; 3],
    pub setopt: unsafe extern "C" fn(*mut fid, c_int, c_int, *const c_void, usize) -> c_int,
}

#[repr(C)]
pub struct fi_ops_cm {
    _before: [usize; 2],
    pub getname: unsafe extern "C" fn(*mut fid, *mut c_void, *mut usize) -> c_int,
}

#[repr(C)]
pub struct fi_ops_rma {
    _before: [usize; 6],
    pub writemsg: unsafe extern "C" fn(*mut fid_ep, *const fi_msg_rma, u64) -> isize,
}

#[repr(C)]
pub struct fi_msg_rma {
    pub msg_iov: *const iovec,
    pub desc: *mut *mut c_void,
    pub iov_count: usize,
    pub addr: u64,
    pub rma_iov: *const fi_rma_iov,
    pub rma_iov_count: usize,
    pub context: Context,
    pub data: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct iovec {
    pub iov_base: *mut c_void,
    pub iov_len: usize,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct fi_rma_iov {
    pub addr: u64,
    pub len: usize,
    pub key: u64,
}

//! What `fi_getinfo` takes and gives. The library allocates all of it.

use std::ffi::{c_char, c_int, c_void};

use super::fid;

#[repr(C)]
pub struct fi_info {
    pub next: *mut fi_info,
    pub caps: u64,
    pub mode: u64,
    pub addr_format: u32,
    _addresses_and_handle: [usize; 5],
    pub tx_attr: *mut fi_tx_attr,
    pub rx_attr: *mut fi_rx_attr,
    pub ep_attr: *mut fi_ep_attr,
    pub domain_attr: *mut fi_domain_attr,
    pub fabric_attr: *mut fi_fabric_attr,
    pub nic: *mut fid_nic,
}

#[repr(C)]
pub struct fi_tx_attr {
    _before: [u64; 6],
    pub size: usize,
    pub iov_limit: usize,
    pub rma_iov_limit: usize,
}

#[repr(C)]
pub struct fi_rx_attr {
    _before: [u64; 6],
    pub size: usize,
}

#[repr(C)]
pub struct fi_ep_attr {
    pub kind: c_int,
    _protocol: [u32; 2],
    pub max_msg_size: usize,
}

#[repr(C)]
pub struct fi_domain_attr {
    _domain: *mut c_void,
    pub name: *mut c_char,
    pub threading: c_int,
    _progress_and_resources: [c_int; 3],
    pub av_type: c_int,
    pub mr_mode: c_int,
    pub mr_key_size: usize,
    pub cq_data_size: usize,
}

#[repr(C)]
pub struct fi_fabric_attr {
    _fabric: *mut c_void,
    pub name: *mut c_char,
    pub prov_name: *mut c_char,
}

#[repr(C)]
pub struct fid_nic {
    _fid: fid,
    _device_attr: *mut c_void,
    pub bus_attr: *mut fi_bus_attr,
}

#[repr(C)]
pub struct fi_bus_attr {
    pub bus_type: c_int,
    pub attr: fi_pci_attr,
}

#[repr(C)]
pub struct fi_pci_attr {
    pub domain_id: u16,
    pub bus_id: u8,
    pub device_id: u8,
    pub function_id: u8,
}

//! Checks the bindings against the installed headers.

use disagg_testkit::{abi, layout};

use super::*;

macro_rules! constants {
    ($($name:ident),* $(,)?) => { vec![$(abi::fact(stringify!($name), $name)),*] };
}

const HEADERS: &[&str] = &["rdma/fabric.h", "rdma/fi_cm.h", "rdma/fi_errno.h", "rdma/fi_rma.h"];

#[test]
fn the_bindings_match_the_headers() {
    let facts = [
        constants![FI_MSG, FI_RMA, FI_WRITE, FI_RECV, FI_TRANSMIT, FI_REMOTE_WRITE, FI_REMOTE_CQ_DATA],
        constants![FI_COMPLETION, FI_HMEM, FI_NUMERICHOST, FI_SOURCE, FI_CONTEXT, FI_KEY_NOTAVAIL],
        constants![FI_MR_LOCAL, FI_MR_VIRT_ADDR, FI_MR_ALLOCATED, FI_MR_PROV_KEY, FI_MR_ENDPOINT, FI_MR_HMEM],
        constants![FI_SOCKADDR_IN, FI_SOCKADDR_IN6, FI_EP_RDM, FI_THREAD_SAFE, FI_BUS_PCI, FI_HMEM_CUDA],
        constants![FI_CQ_FORMAT_DATA, FI_WAIT_NONE, FI_WAIT_FD, FI_GETWAIT, FI_ENABLE, FI_OPT_ENDPOINT],
        constants![FI_DELIVERY_COMPLETE, FI_REMOTE_COMM, FI_EAGAIN, FI_ENODATA, FI_EOPNOTSUPP, FI_EAVAIL],
        layout!(prefix "struct fi_info" = fi_info {
            next, caps, mode, addr_format, tx_attr, rx_attr, ep_attr, domain_attr, fabric_attr, nic
        }),
        layout!(prefix "struct fi_tx_attr" = fi_tx_attr { size, iov_limit, rma_iov_limit }),
        layout!(prefix "struct fi_rx_attr" = fi_rx_attr { size }),
        layout!(prefix "struct fi_ep_attr" = fi_ep_attr { kind = "type", max_msg_size }),
        layout!(prefix "struct fi_domain_attr" = fi_domain_attr {
            name, threading, av_type, mr_mode, mr_key_size, cq_data_size
        }),
        layout!(prefix "struct fi_fabric_attr" = fi_fabric_attr { name, prov_name }),
        layout!(prefix "struct fid_nic" = fid_nic { bus_attr }),
        layout!("struct fi_bus_attr" = fi_bus_attr { bus_type, attr }),
        layout!("struct fi_pci_attr" = fi_pci_attr { domain_id, bus_id, device_id, function_id }),
        layout!("struct fid" = fid { ops }),
        layout!(prefix "struct fi_ops" = fi_ops { close, bind, control }),
        layout!(prefix "struct fid_fabric" = fid_fabric { ops }),
        layout!(prefix "struct fi_ops_fabric" = fi_ops_fabric { domain, eq_open, trywait }),
        layout!(prefix "struct fid_domain" = fid_domain { ops, mr }),
        layout!(prefix "struct fi_ops_domain" = fi_ops_domain { av_open, cq_open, endpoint }),
        layout!(prefix "struct fi_ops_mr" = fi_ops_mr { regattr }),
        layout!(prefix "struct fi_mr_attr" = fi_mr_attr {
            mr_iov, iov_count, access, offset, requested_key, iface, device
        }),
        layout!("struct fid_mr" = fid_mr { mem_desc, key }),
        layout!("struct fi_av_attr" = fi_av_attr { kind = "type", rx_ctx_bits, count }),
        layout!(prefix "struct fid_av" = fid_av { ops }),
        layout!(prefix "struct fi_ops_av" = fi_ops_av { insert }),
        layout!("struct fi_cq_attr" = fi_cq_attr { size, flags, format, wait_obj }),
        layout!(prefix "struct fid_cq" = fid_cq { ops }),
        layout!(prefix "struct fi_ops_cq" = fi_ops_cq { read, readerr, strerror }),
        layout!("struct fi_cq_data_entry" = fi_cq_data_entry { op_context, flags, data }),
        layout!(prefix "struct fi_cq_err_entry" = fi_cq_err_entry { err, prov_errno, err_data, err_data_size }),
        layout!("struct fi_eq_attr" = fi_eq_attr { wait_obj }),
        layout!("struct fid_eq" = fid_eq { ops }),
        layout!(prefix "struct fi_ops_eq" = fi_ops_eq { read, readerr }),
        layout!("struct fi_eq_err_entry" = fi_eq_err_entry { err, prov_errno }),
        layout!("struct fi_context" = fi_context {}),
        layout!(prefix "struct fid_ep" = fid_ep { ops, cm, rma }),
        layout!(prefix "struct fi_ops_ep" = fi_ops_ep { setopt }),
        layout!(prefix "struct fi_ops_cm" = fi_ops_cm { getname }),
        layout!(prefix "struct fi_ops_rma" = fi_ops_rma { writemsg }),
        layout!(
            "struct fi_msg_rma" =
                fi_msg_rma { msg_iov, desc, iov_count, addr, rma_iov, rma_iov_count, context, data }
        ),
        layout!("struct iovec" = iovec { iov_base, iov_len }),
        layout!("struct fi_rma_iov" = fi_rma_iov { addr, len, key }),
    ];
    abi::check("libfabric", HEADERS, &facts.concat());
}

/// Older headers have no `providers/fi_peer.h`, so it skips with them.
#[test]
fn the_newer_bindings_match_the_newer_headers() {
    let facts = [
        constants![FI_MR_DMABUF, FI_OPT_CUDA_API_PERMITTED, FI_OPT_SHARED_MEMORY_PERMITTED],
        layout!("struct fi_mr_dmabuf" = fi_mr_dmabuf { fd, offset, len, base_addr }),
        layout!(prefix "struct fi_mr_attr" = fi_mr_attr { mr_iov = "dmabuf", hmem_data }),
        layout!("struct fi_cq_err_entry" = fi_cq_err_entry { src_addr }),
    ];
    abi::check("libfabric_2", &[HEADERS, &["rdma/providers/fi_peer.h"]].concat(), &facts.concat());
}

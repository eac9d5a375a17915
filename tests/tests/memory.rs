//! Each kind of memory between real processes, and the path that it takes.

use disagg_testkit::gpu;
use disagg_tests::Memory::{self, *};
use disagg_tests::{Hosting, Spec, Traffic, View, for_case, models};
use disagg_transceiver::{Layout, Path};

#[track_caller]
pub fn assert_links(views: &[View], transport: &str, path: Path) {
    let links: Vec<_> = views.iter().flat_map(|view| &view.links).collect();
    assert!(
        !links.is_empty() && links.iter().all(|link| (&*link.transport, link.path) == (transport, path)),
        "{links:?}"
    );
}

/// A tensor for each buffer on both sides, so that there are several to map.
fn specs(from: Memory, to: Memory) -> [Spec; 2] {
    let spec = |memory| Spec::new(&models::wide(), "tp1").memory(memory).set("chunk_bytes", 300_000);
    [spec(from).layout(Layout::Layers), spec(to).layout(Layout::LayersNhd).block_tokens(16)]
}

fn verify(specs: [Spec; 2], transport: &str, path: Path) {
    let views = Traffic::default().run_all_workflows(specs, &Hosting::Processes);
    assert_links(&views, transport, path);
}

/// `local` is left to be chosen.
fn verify_cases(cases: &[(Memory, Memory, &str, Path)]) {
    for case @ &(from, to, transport, path) in cases {
        let specs =
            specs(from, to).map(|spec| spec.over(if transport == "local" { "auto" } else { transport }));
        for_case(case, || verify(specs, transport, path));
    }
}

#[test]
fn an_engines_memfd_is_mapped_and_its_heap_is_staged() {
    verify_cases(&[
        (Heap, Memfd, "local", Path::Mapped),
        (Memfd, Heap, "local", Path::Staged),
        (Heap, Memfd, "tcp", Path::Staged),
    ]);
}

#[test]
fn either_side_can_force_staging() {
    for side in 0..2 {
        let mut specs = specs(Host, Host);
        specs[side] = specs[side].clone().set("force_staging", true);
        for_case(side, || verify(specs, "local", Path::Staged));
    }
}

#[test]
fn gpu_memory_from_cuda_malloc_is_mapped_even_with_all_tensors_in_one_allocation() {
    let Some(_) = gpu() else { return };
    verify_cases(&[
        (OneCudaMalloc, CudaMalloc, "local", Path::Mapped),
        (CudaMalloc, OneCudaMalloc, "local", Path::Mapped),
    ]);
}

#[test]
fn gpu_memory_from_vmm_is_mapped_if_it_has_handles_and_staged_if_not() {
    let Some(_) = gpu() else { return };
    verify_cases(&[
        (VmmPrivate, VmmChunks, "local", Path::Mapped),
        (VmmChunks, VmmPrivate, "local", Path::Staged),
    ]);
}

#[test]
fn gpu_memory_crosses_tcp_through_the_host() {
    let Some(_) = gpu() else { return };
    verify_cases(&[(Gpu, CudaMalloc, "tcp", Path::HostStaged)]);
}

#[test]
fn a_host_cache_and_a_gpu_cache_reach_each_other() {
    let Some(_) = gpu() else { return };
    for transport in ["local", "tcp"] {
        verify_cases(&[(Host, Gpu, transport, Path::HostStaged), (Gpu, Host, transport, Path::HostStaged)]);
    }
}

#[test]
fn forced_staging_stays_on_the_gpu() {
    let Some(_) = gpu() else { return };
    verify(specs(Gpu, Gpu).map(|spec| spec.set("force_staging", true)), "local", Path::Staged);
}

#[test]
fn tp2pp2_reaches_tp4_on_the_gpu() {
    let Some(_) = gpu() else { return };
    let model = models::windowed(&models::wide(), &[256, 24], 4);
    verify(["tp2pp2", "tp4"].map(|topology| Spec::new(&model, topology).memory(Gpu)), "local", Path::Mapped);
}

#[test]
fn whole_requests_cross_an_emulated_device() {
    let tests = [
        "tp2pp2_reaches_tp4_on_the_gpu",
        "forced_staging_stays_on_the_gpu",
        "a_host_cache_and_a_gpu_cache_reach_each_other",
        "random_cases_verify_on_the_gpu",
        "a_flipped_bit_is_named_on_the_gpu",
    ];
    disagg_testkit::emulator::run_tests(concat!(env!("CARGO_TARGET_TMPDIR"), "/emulated-requests"), &tests);
}

//! Every rank in a process of its own, in every workflow, over `local` and over `tcp`.

use disagg_tests::{Hosting, Spec, Traffic, for_case, models};
use disagg_transceiver::{Buffer, DType, Layout, LifeCycle, Model, Path, Role};

fn verify(specs: [Spec; 2], traffic: &Traffic) {
    for (transport, path) in [("local", Path::Mapped), ("tcp", Path::Staged)] {
        let specs = specs.clone().map(|spec| spec.over(transport));
        let views = for_case(transport, || traffic.run_all_workflows(specs, &Hosting::Processes));
        crate::memory::assert_links(&views, transport, path);
    }
}

fn pair(model: &Model, context: &str, generation: &str) -> [Spec; 2] {
    [Spec::new(model, context), Spec::new(model, generation)]
}

#[test]
fn tp2pp2_reaches_tp4() {
    verify(pair(&models::wide(), "tp2pp2", "tp4"), &Traffic::default());
}

#[test]
fn a_dozen_cases_of_the_matrix_verify() {
    let plain = models::attention(4);
    for (model, context, generation) in [
        (plain.clone(), "tp1", "tp1"),
        (plain.clone(), "pp2", "tp1"),
        (models::windowed(&plain, &[24], 0), "tp2", "pp2"),
        (models::windowed(&plain, &[256, 24], 0), "tp4", "tp2pp2"),
        (plain.clone(), "pp4", "tp4"),
        (plain.clone(), "dp2pp2", "dp2pp2"),
        (plain.clone(), "dp4", "tp2pp2"),
        (models::mla(4), "dp2", "tp2"),
        (models::mla(4), "tp4", "tp8"),
        (models::attention(7), "tp2pp2", "pp4"),
        (models::indexed(&[0, 3]), "tp2", "dp2"),
        (models::mamba(), "tp2", "tp4"),
    ] {
        for_case((context, generation), || verify(pair(&model, context, generation), &Traffic::default()));
    }
}

#[test]
fn context_parallelism_on_either_side_and_heads_that_do_not_divide_verify() {
    let model = models::windowed(&models::mamba(), &[256, 256, 256, 24], 4);
    for (context, generation) in [("cp2", "tp2"), ("pp2", "tp2cp2"), ("cp2", "cp3"), ("tp3", "tp2")] {
        for_case((context, generation), || verify(pair(&model, context, generation), &Traffic::default()));
    }
}

#[test]
fn block_sizes_and_memory_orders_are_converted() {
    let model = models::windowed(&models::attention(4), &[256, 24], 4);
    for case @ [from, to] in [
        [(8, Layout::V2), (32, Layout::V2)],
        [(8, Layout::V2), (8, Layout::V2Nhd)],
        [(12, Layout::LayersNhd), (5, Layout::Layers)],
    ] {
        let specs = [("tp2", from), ("pp2", to)].map(|(topology, (tokens, layout))| {
            Spec::new(&model, topology).block_tokens(tokens).layout(layout)
        });
        for_case(case, || verify(specs, &Traffic::default()));
    }
}

#[test]
fn a_cached_prefix_may_be_the_whole_prompt() {
    let traffic = Traffic::prompts(&[30, 60, 80, 30]).cached(&[7, 41, 80, 30]);
    verify(pair(&models::attention(4), "pp2", "tp2"), &traffic);
}

#[test]
fn nvfp4_moves_with_its_block_scales() {
    verify(pair(&models::typed(4, DType::Nvfp4), "tp2", "pp2"), &Traffic::default());
}

#[test]
fn a_draft_layer_on_one_side_stays_there() {
    let model = models::attention(4);
    let draft = Buffer::attention(4, 2, 16, DType::Fp32).map(Buffer::one_sided);
    let drafting = model.clone().with_buffers(draft).unwrap();
    for [context, generation] in [[&drafting, &model], [&model, &drafting]] {
        verify([Spec::new(context, "pp2"), Spec::new(generation, "tp2")], &Traffic::default());
    }
}

#[test]
fn a_users_own_buffer_goes_with_each_request() {
    let hidden = Buffer::new(3, Role::new("hidden_state"), DType::Bf16, 1001).life(LifeCycle::PerRequest);
    let model = models::attention(4).with_buffers([hidden]).unwrap();
    verify(pair(&model, "pp2", "tp2"), &Traffic::default().cached(&[0, 0, 80]));
}

from tests.xla.test_evaluation import assert_fixed_shapes_and_the_losses_of_the_cpu


def test_more_items_compile_nothing_more_on_two_devices(gpt2):
    assert_fixed_shapes_and_the_losses_of_the_cpu(gpt2, devices=2)

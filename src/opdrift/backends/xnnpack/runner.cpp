// Runs a .pte. It takes the flags of ExecuTorch's executor_runner that opdrift needs:
//   runner --model_path FILE --inputs FILE,FILE --output_file STEM
//          [--method_name NAME] [--data_path FILE] [--server_mode=true]
// In place of --inputs, --calls names a folder that has a folder of input files for each call.
#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>
#include <set>
#include <sstream>

using namespace executorch;

[[noreturn]] static void fail(const std::string& why) {
  std::cerr << why << std::endl;
  std::exit(1);
}

template <typename T>
static T number(const std::string& bytes) {
  T value{};
  std::memcpy(&value, bytes.data(), std::min(sizeof value, bytes.size()));
  return value;
}

template <typename Files>
static void call(extension::Module& module, const std::string& method, const Files& files, const std::string& stem) {
  const auto meta = module.method_meta(method);
  if (!meta.ok()) fail("The method " + method + " cannot be read");

  std::vector<runtime::EValue> inputs;
  std::vector<extension::TensorPtr> tensors;
  for (const std::string& file : files) {
    std::stringstream content;
    content << std::ifstream(file, std::ios::binary).rdbuf();
    const std::string bytes = content.str();
    const auto tag = meta->input_tag(inputs.size());
    if (!tag.ok()) fail("The method has no input for " + file);
    if (*tag == runtime::Tag::Tensor) {
      const auto info = meta->input_tensor_meta(inputs.size());
      if (bytes.size() != info->nbytes()) fail(file + " has another size than its input");
      // Some kernels read a little past the end of a tensor.
      char* data = static_cast<char*>(std::memcpy(std::calloc(bytes.size() + 128, 1), bytes.data(), bytes.size()));
      tensors.push_back(extension::make_tensor_ptr(
          {info->sizes().begin(), info->sizes().end()}, data, {info->dim_order().begin(), info->dim_order().end()}, {},
          info->scalar_type()));
      inputs.emplace_back(*tensors.back());
    } else if (*tag == runtime::Tag::Int) {
      inputs.emplace_back(number<int64_t>(bytes));
    } else if (*tag == runtime::Tag::Double) {
      inputs.emplace_back(number<double>(bytes));
    } else if (*tag == runtime::Tag::Bool) {
      inputs.emplace_back(number<bool>(bytes));
    } else {
      inputs.emplace_back();
    }
  }

  const auto outputs = module.execute(method, inputs);
  if (!outputs.ok()) fail("The method failed with error " + std::to_string(static_cast<int>(outputs.error())));
  for (size_t n = 0; n < outputs->size(); ++n) {
    if (!(*outputs)[n].isTensor()) continue;
    const auto& tensor = (*outputs)[n].toTensor();
    std::ofstream(stem + "-" + std::to_string(n) + ".bin", std::ios::binary)
        .write(static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes());
  }
}

static std::set<std::string> listed(const std::string& folder) {
  std::set<std::string> paths;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) paths.insert(entry.path());
  return paths;
}

int main(int argc, char** argv) {
  std::map<std::string, std::string> flags;
  for (int n = 1; n < argc; ++n) {
    const std::string flag = argv[n];
    flags[flag] = flag.find('=') == std::string::npos && n + 1 < argc ? argv[++n] : "";
  }
  const std::filesystem::path model = flags["--model_path"];
  std::vector<std::string> data, files;
  if (flags.count("--data_path")) data.push_back(flags["--data_path"]);
  if (flags.count("--calls"))
    for (const auto& file : listed(std::filesystem::absolute(model).parent_path()))
      if (std::filesystem::path(file).extension() == ".ptd") data.push_back(file);
  extension::Module module(model, data);
  if (module.load() != runtime::Error::Ok) fail("The program cannot be read from " + model.string());
  const std::string method = flags.count("--method_name") ? flags["--method_name"] : *module.program()->get_method_name(0);

  std::stringstream names(flags["--inputs"]);
  for (std::string file; std::getline(names, file, ',');) files.push_back(file);
  const auto run = [&](const auto& given) { call(module, method, given, flags["--output_file"]); };
  if (flags.count("--calls"))
    for (const auto& folder : listed(flags["--calls"])) run(listed(folder));
  else if (flags.count("--server_mode=true"))
    for (std::string line; std::getline(std::cin, line);) run(files);
  else
    run(files);
}
